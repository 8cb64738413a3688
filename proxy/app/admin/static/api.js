// The management API. URLs are relative, so that the console also works under a reverse proxy's prefix.

import { queryString } from "./route.js";
import { token } from "./token.js";

const PATIENCE_SECONDS = 20;
const MAY_HAVE_HAPPENED =
  "The change may still have been made, or be made later. Look at the list before you repeat it.";

/** Resolves to the whole answer, as `{headers, blob}`. An error has the answer's `status`, if there was one. */
export async function call(method, path, { query = {}, body, headers } = {}) {
  const sentToken = token();
  const { response, blob } = await reach(`../api/${path}${queryString(query)}`, {
    method,
    body: body && JSON.stringify(body),
    headers: { authorization: `Bearer ${sentToken}`, "content-type": "application/json", ...headers },
  });
  if (response.ok) return { headers: response.headers, blob };
  const envelope = await json({ blob }).catch(() => null); // a proxy in front answers in HTML
  const doubt = method !== "GET" && response.status >= 500 ? ` ${MAY_HAVE_HAPPENED}` : "";
  const message = envelope?.error?.message ?? `The server answered ${response.status}.${doubt}`;
  if (response.status === 401 && sentToken === token())
    dispatchEvent(new CustomEvent("token-refused", { detail: message }));
  throw Object.assign(new Error(message), { status: response.status });
}

export const json = async ({ blob }) => JSON.parse(await blob.text());
export const get = async (path, query) => json(await call("GET", path, { query }));

let signedIn = {};

/** Who is signed in, as `/api/me` says. It is undefined until `learnWho` has finished for the present token. */
export const me = () => (signedIn.token === token() ? signedIn.me : undefined);
export const isDeveloper = () => me()?.role === "key";
export const mayWrite = () => me()?.role === "admin";

export async function learnWho() {
  signedIn = { token: token(), me: await get("me") };
}

/** A developer reads the same reports as an admin, under `me/` and for their key alone. */
export const reportPath = (name) => (isDeveloper() ? `me/${name}` : name);
export const report = (name, query) => get(reportPath(name), query);
export const usage = async (by, query) => (await report("usage", { by, ...query })).rows;

let sentences;

/** The sentences for codes in the ledger. They come from the modules that define the codes. */
export async function glossary() {
  return (sentences ??= await json(await reach("glossary.json", { method: "GET" })));
}

async function reach(url, options) {
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), PATIENCE_SECONDS * 1000);
  try {
    const response = await fetch(url, { cache: "no-store", signal: patience.signal, ...options });
    return { response, blob: await response.blob() };
  } catch {
    const problem = patience.signal.aborted
      ? `Seamline did not answer in ${PATIENCE_SECONDS} seconds.`
      : "Seamline cannot be reached. Check that it is still running.";
    throw new Error(options.method === "GET" ? problem : `${problem} ${MAY_HAVE_HAPPENED}`);
  } finally {
    clearTimeout(timer);
  }
}
