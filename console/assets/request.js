// Requests to the console.

// Over HTTP/1.1, all tabs of a browser share six connections to the console, so every request must end.
const TIMEOUT_MS = 15000;

// sendRequest fetches a relative url. The timeout includes the response's body.
export function sendRequest(url) {
  // The document's own URL may contain credentials, which fetch refuses.
  return fetch(new URL(url, location.origin + location.pathname), {
    headers: { "X-Requested-With": "fetch" }, // a 401 then opens no password dialog
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
}
