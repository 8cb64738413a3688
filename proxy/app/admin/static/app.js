// The shell: shows the view that the URL names, or the sign-in form.

import { isDeveloper, learnWho, me } from "./api.js";
import { fill, h } from "./dom.js";
import { empty, later } from "./parts.js";
import { presentPlace, returnTo, settle } from "./place.js";
import { currentRoute, link, refresh } from "./route.js";
import { forgetToken, shareTokenBetweenTabs, signOut, takeTokenFromUrl, token } from "./token.js";
import { keys } from "./views/keys.js";
import { overview } from "./views/overview.js";
import { monthlyReport } from "./views/report.js";
import { session } from "./views/session.js";
import { sessions } from "./views/sessions.js";
import { signIn } from "./views/sign-in.js";

const VIEWS = new Map([
  ["overview", { title: "Overview", render: overview }],
  ["sessions", { title: "Sessions", render: sessions }],
  ["session", { title: "Session", render: session, tab: "sessions", placesItself: true }],
  ["keys", { title: "Keys", render: keys, isForStaff: true }],
  ["report", { title: "Report", render: monthlyReport }],
]);
const deadEnd = (title, words) => ({
  title,
  render: () => empty(words, h("a", { href: link("overview") }, "Go to the overview")),
});
const DEMO_TOKEN_PREFIX = "simulated-";

const find = (selector) => document.querySelector(selector);
const places = new Map(); // by the fragment of each URL that was left
let refusal;
let shownTitle;

function choose(view) {
  if (!token()) return { title: "Sign in", render: () => signIn(refusal) };
  if (!me()) return { title: "Signing in", render: () => later(learnWho(), refresh) };
  const chosen = VIEWS.get(view) ?? deadEnd("Not found", "There is no such page");
  return chosen.isForStaff && isDeveloper() ? deadEnd("Not for a key", "This page needs an admin's token") : chosen;
}

function showHeader(tab) {
  find("nav").hidden = !me();
  find("#sign-out").hidden = !token();
  find("#simulated").hidden = !token()?.startsWith(DEMO_TOKEN_PREFIX);
  const who = { key: me()?.name, viewer: "Read only" }[me()?.role];
  fill(find("#who"), who).hidden = !who;
  for (const anchor of find("nav").children) {
    anchor.ariaCurrent = anchor.hash === link(tab) ? "page" : null;
    anchor.hidden = anchor.hash === link("keys") && isDeveloper();
  }
}

function show(event) {
  takeTokenFromUrl();
  const { view, settings } = currentRoute();
  const { title, render, tab = view, placesItself } = choose(view);
  const left = event?.oldURL && new URL(event.oldURL).hash;
  // A secret's dialog stays, since it cannot be shown again.
  if (left != null || !token()) for (const box of document.querySelectorAll("dialog:not(.keeps)")) box.close();
  const place = presentPlace();
  if (left) places.set(left, place);
  document.title = `${title} · Seamline`;
  showHeader(tab);
  returnTo(placesItself ? undefined : title === shownTitle ? place : places.get(location.hash));
  shownTitle = title;
  const main = fill(find("main"), render(settings));
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
  settle();
  refusal = undefined;
}

addEventListener("hashchange", show);
addEventListener("token-refused", ({ detail }) => {
  forgetToken();
  refusal = detail;
  refresh();
});
find("#sign-out").addEventListener("click", signOut);
show();
shareTokenBetweenTabs();
