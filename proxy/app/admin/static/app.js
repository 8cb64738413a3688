// The shell: shows the view that the URL names, or the sign-in form.

import { fill, h } from "./dom.js";
import { empty } from "./parts.js";
import { currentRoute, link, refresh } from "./route.js";
import { forgetToken, shareTokenBetweenTabs, signOut, takeTokenFromUrl, token } from "./token.js";
import { keys } from "./views/keys.js";
import { overview } from "./views/overview.js";
import { report } from "./views/report.js";
import { session } from "./views/session.js";
import { sessions } from "./views/sessions.js";
import { signIn } from "./views/sign-in.js";

const VIEWS = new Map([
  ["overview", { title: "Overview", render: overview }],
  ["sessions", { title: "Sessions", render: sessions }],
  ["session", { title: "Session", render: session, tab: "sessions" }],
  ["keys", { title: "Keys", render: keys }],
  ["report", { title: "Report", render: report }],
]);
const NOT_FOUND = {
  title: "Not found",
  render: () => empty("There is no such page", h("a", { href: link("overview") }, "Go to the overview")),
};
const DEMO_TOKEN_PREFIX = "simulated-";

const find = (selector) => document.querySelector(selector);
let wasRefused = false;

function show() {
  takeTokenFromUrl();
  const { view, settings } = currentRoute();
  const signedOut = { title: "Sign in", render: () => signIn(wasRefused) };
  const { title, render, tab = view } = token() ? (VIEWS.get(view) ?? NOT_FOUND) : signedOut;
  const isNewPage = document.title !== `${title} · Seamline`;
  document.title = `${title} · Seamline`;
  find("nav").hidden = find("#sign-out").hidden = !token();
  find("#simulated").hidden = !token()?.startsWith(DEMO_TOKEN_PREFIX);
  for (const anchor of find("nav").children) anchor.ariaCurrent = anchor.hash === link(tab) ? "page" : null;
  find("dialog")?.close();
  const focused = document.activeElement.name;
  const main = fill(find("main"), render(settings));
  const control = [...main.querySelectorAll("input, select")].find((one) => one.autofocus || one.name === focused);
  (control ?? main).focus({ preventScroll: true });
  if (isNewPage) scrollTo(0, 0);
  wasRefused = false;
}

addEventListener("hashchange", show);
addEventListener("token-refused", () => {
  if (!token()) return;
  forgetToken();
  wasRefused = true;
  refresh();
});
find("#sign-out").addEventListener("click", signOut);
show();
shareTokenBetweenTabs();
