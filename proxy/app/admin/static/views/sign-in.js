import { fill, h } from "../dom.js";
import { alertLine, field } from "../parts.js";
import { refresh } from "../route.js";
import { keepToken } from "../token.js";

export function signIn(refusal) {
  const input = h("input", {
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "current-password",
    pattern: "[ -~]+", // what a header can carry
    title: "A token or key has only ASCII letters, digits and punctuation.",
  });
  function onsubmit(event) {
    event.preventDefault();
    keepToken(input.value.trim());
    refresh();
  }
  const hint = [
    "Your own key shows your own spend. ",
    [h("code", "admin_token"), " or ", h("code", "viewer_token"), ", from the config, shows everyone's. "],
    "Closing the tab forgets it.",
  ];
  const reason = /expired|disabled/.test(refusal)
    ? refusal
    : "Check that it is whole. A token that Seamline made up itself works only until Seamline stops.";
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.note", "Open the link that ", h("code", "seamline serve --console"), " prints, or enter a token or key."),
    field("Token or key", input, hint),
    fill(alertLine(), refusal && `That token was refused. ${reason}`),
    h("button.primary", "Sign in"),
  );
}
