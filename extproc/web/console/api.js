// Calls the admin listener, with the token if one was given. A refused token raises the event `unauthorised`.

export function useToken(token) {
  sessionStorage.setItem("token", token);
}

// A header holds bytes, so a token goes as its UTF-8.
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export function urlOf(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return given.size ? `${path}?${given}` : path;
}

// Throws an Error that is fit to show. It has a `status` if the sidecar answered.
export async function call(method, url, { body, signal } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = {
    ...(token && { authorization: `Bearer ${asHeader(token)}` }),
    ...(body && { "content-type": "application/json" }),
  };
  let reply;
  try {
    reply = await fetch(url, { method, headers, body: JSON.stringify(body), signal });
    if (reply.ok) return await reply.json();
  } catch {
    throw new Error("The sidecar does not answer.");
  }
  if (reply.status === 401 && token === sessionStorage.getItem("token")) {
    sessionStorage.removeItem("token");
    dispatchEvent(new CustomEvent("unauthorised", { detail: { hadToken: token != null } }));
  }
  const message = (await reply.json().catch(() => null))?.error?.message ?? `The sidecar answered ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}
