// The token or key that signed in. It lasts as long as the tab, and leaves the page only in an Authorization header.

import { currentRoute, link, refresh } from "./route.js";

const NAME = "seamline-admin-token";
const WANTED_VIEW = "seamline-wanted-view";
const otherTabs = new BroadcastChannel(NAME);

export const token = () => sessionStorage.getItem(NAME);
export const keepToken = (value) => sessionStorage.setItem(NAME, value);
export const forgetToken = () => sessionStorage.removeItem(NAME);

/**
 * A sign-in link has the token in its fragment. It must not stay in the address bar, or behind the Back button.
 * The link leads to its own view if it has one, or else to the view that was waiting for a sign-in.
 */
export function takeTokenFromUrl() {
  const { view, settings } = currentRoute();
  const bare = new URLSearchParams(location.hash.slice(1));
  const given = location.hash.startsWith("#/") ? settings.token : bare.get("token");
  if (given == null) {
    if (token()) sessionStorage.removeItem(WANTED_VIEW);
    else sessionStorage.setItem(WANTED_VIEW, link(view, settings));
    return;
  }
  const own = settings.token != null && link(view, { ...settings, token: null });
  history.replaceState(null, "", own || (sessionStorage.getItem(WANTED_VIEW) ?? link("overview")));
  keepToken(given);
  otherTabs.postMessage({ token: given });
}

export function signOut() {
  forgetToken();
  otherTabs.postMessage({ signOut: true });
  refresh();
}

/** So that a link opened in a new tab needs no second sign-in. Only pages of this origin hear the channel. */
export function shareTokenBetweenTabs() {
  otherTabs.onmessage = ({ data }) => {
    if (data.ask && token()) otherTabs.postMessage({ token: token() });
    if (data.token && !token()) keepToken(data.token);
    else if (data.signOut) forgetToken();
    else return;
    refresh();
  };
  if (!token()) otherTabs.postMessage({ ask: true });
}
