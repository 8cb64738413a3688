// The management API. URLs are relative, so that the console also works under a reverse proxy's prefix.

import { queryString } from "./route.js";
import { token } from "./token.js";

export async function call(method, path, { query = {}, body, headers } = {}) {
  const response = await reach(`../api/${path}${queryString(query)}`, {
    method,
    body: body && JSON.stringify(body),
    headers: { authorization: `Bearer ${token()}`, "content-type": "application/json", ...headers },
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("token-refused"));
  const envelope = await response.json().catch(() => null); // a proxy in front answers in HTML
  throw new Error(envelope?.error?.message ?? `The server answered ${response.status}.`);
}

export const get = async (path, query) => (await call("GET", path, { query })).json();
export const usage = async (by, span) => (await get("usage", { by, ...span })).rows;

let sentences;

/** The sentences for codes in the ledger. They come from the modules that define the codes. */
export async function glossary() {
  return (sentences ??= await (await reach("glossary.json")).json());
}

async function reach(url, options) {
  try {
    return await fetch(url, { cache: "no-store", ...options });
  } catch {
    throw new Error("Seamline cannot be reached. Check that it is still running.");
  }
}
