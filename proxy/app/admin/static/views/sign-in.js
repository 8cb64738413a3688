import { fill, h } from "../dom.js";
import { alertLine, field } from "../parts.js";
import { refresh } from "../route.js";
import { keepToken } from "../token.js";

export function signIn(wasRefused) {
  const input = h("input", {
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "current-password",
    pattern: "[ -~]+", // what a header can carry
    title: "The token has only ASCII letters, digits and punctuation.",
  });
  function onsubmit(event) {
    event.preventDefault();
    keepToken(input.value.trim());
    refresh();
  }
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.note", "Open the link that ", h("code", "seamline serve --console"), " prints, or enter the admin token."),
    field("Admin token", input, ["It is ", h("code", "admin_token"), " in the config. Closing the tab forgets it."]),
    fill(alertLine(), wasRefused && "That token was refused. One that was made for a run ends with that run."),
    h("button.primary", "Sign in"),
  );
}
