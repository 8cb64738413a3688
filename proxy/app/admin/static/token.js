// The admin token. It lasts as long as the tab, and leaves the page only in an Authorization header.

import { refresh } from "./route.js";

const NAME = "seamline-admin-token";
const otherTabs = new BroadcastChannel(NAME);

export const token = () => sessionStorage.getItem(NAME);
export const keepToken = (value) => sessionStorage.setItem(NAME, value);
export const forgetToken = () => sessionStorage.removeItem(NAME);

/** A sign-in link has the token in its fragment. It must not stay in the address bar, or behind the Back button. */
export function takeTokenFromUrl() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return;
  history.replaceState(null, "", "#/overview");
  keepToken(given);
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
