// A view and its settings live in the URL's fragment, as `#/sessions?key=ci`, so each can be linked to.

export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const link = (view, settings = {}) => `#/${view}${queryString(settings)}`;

export function currentRoute() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)/) ?? [];
  return { view: view || "overview", settings: Object.fromEntries(new URLSearchParams(query)) };
}

/** Draws the current view again, with fresh data. */
export const refresh = () => dispatchEvent(new Event("hashchange"));

export function go(view, settings) {
  if (location.hash === link(view, settings)) refresh();
  else location.hash = link(view, settings);
}
