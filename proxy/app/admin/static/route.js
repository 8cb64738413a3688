// A view and its settings live in the URL's fragment, as `#/sessions?key=ci`, so each can be linked to.

/** An empty value is kept, since `team=` asks for what has no team. */
export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => value != null);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const link = (view, settings = {}) => `#/${view}${queryString(settings)}`;

export function currentRoute() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)/) ?? [];
  return { view: view || "overview", settings: Object.fromEntries(new URLSearchParams(query)) };
}

/** Changes the URL to one that means what is already shown. */
export const rewrite = (view, settings) => history.replaceState(null, "", link(view, settings));

/** Where clients reach Seamline. */
export const baseUrl = () => new URL("..", location).href.slice(0, -1);

/** Draws the current view again, with fresh data. */
export const refresh = () => void dispatchEvent(new Event("hashchange"));

export function go(view, settings) {
  if (location.hash === link(view, settings)) refresh();
  else location.hash = link(view, settings);
}
