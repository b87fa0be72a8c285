// The HTTP client. URLs are relative, so that the console also works under a proxy's path prefix.

/**
 * @typedef {Partial<UploadControl> & {query?: Query, json?: object, body?: XMLHttpRequestBodyInit,
 *   headers?: Record<string, string>, responseType?: "json" | "blob", anonymous?: boolean}} RequestOptions
 */

/**
 * session.js sets `recover`, which resolves once this tab's user is signed in again.
 * @type {{user: Api.SignedIn | null, recover(): Promise<void>}}
 */
export const session = { user: null, async recover() {} };

/** A failed request. `status` is 0 if there was no response. `type` and `parameter` come from the problem document. */
export class ApiError extends Error {
  /** @param {number} status @param {string} message @param {{type?: string, parameter?: string}} [problem] */
  constructor(status, message, problem) {
    super(message);
    this.status = status;
    this.type = problem?.type?.split(":").at(-1);
    this.parameter = problem?.parameter;
  }
}

/** An array repeats its parameter. @param {string} path @param {Query} query */
export function buildUrl(path, query = {}) {
  const entries = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const pairs = entries.flatMap(([name, value]) => [value].flat().map((item) => [name, String(item)]));
  const search = String(new URLSearchParams(pairs));
  return `v1/${path}${search && `?${search}`}`;
}

/**
 * Uses XMLHttpRequest, because fetch cannot report an upload's progress.
 * @type {(method: string, path: string, csrfToken: string, options: RequestOptions) => Promise<XMLHttpRequest>}
 */
function sendXhr(method, path, csrfToken, { query, json, body, headers, onProgress, signal, responseType = "json" }) {
  return new Promise((resolve, reject) => {
    const onAbort = () => reject(new ApiError(0, "The upload was stopped."));
    if (signal?.aborted) return onAbort();
    const xhr = new XMLHttpRequest();
    xhr.open(method, buildUrl(path, query));
    xhr.responseType = responseType;
    const allHeaders = { "X-CSRF-Token": csrfToken, "Content-Type": json && "application/json", ...headers };
    for (const [name, value] of Object.entries(allHeaders)) if (value) xhr.setRequestHeader(name, value);
    if (onProgress) xhr.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    xhr.onload = () => resolve(xhr);
    xhr.onerror = () => reject(new ApiError(0, "The service cannot be reached. Check your connection, and try again."));
    xhr.onabort = onAbort;
    signal?.addEventListener("abort", () => xhr.abort());
    xhr.send(json ? JSON.stringify(json) : body);
  });
}

/** @param {XMLHttpRequest} xhr */
async function parseError({ status, response }) {
  const problem = response instanceof Blob ? await new Response(response).json().catch(() => {}) : response;
  return new ApiError(
    status,
    problem?.detail ?? `The server answered ${status}. Try again, and tell your administrator if it happens again.`,
    problem,
  );
}

/**
 * Sends a request with this tab's CSRF token, and throws an ApiError unless it succeeds. The service rejects the token
 * if the session cookie has expired or belongs to another user; the request is then repeated after a new sign-in.
 * An `anonymous` request has no token and is never repeated.
 * @type {(method: string, path: string, options?: RequestOptions) => Promise<XMLHttpRequest>}
 */
export async function sendRequest(method, path, options = {}) {
  const csrfToken = options.anonymous ? null : session.user?.csrf_token;
  const xhr = await sendXhr(method, path, csrfToken, options);
  if (xhr.status < 300) return xhr;
  if (csrfToken && (xhr.status === 401 || xhr.status === 403)) {
    await session.recover();
    if (session.user.csrf_token !== csrfToken) return sendRequest(method, path, options);
  }
  throw await parseError(xhr);
}

/** Returns the response body. @type {(method: string, path: string, options?: RequestOptions) => Promise<any>} */
export const callApi = async (method, path, options) => (await sendRequest(method, path, options)).response;
/** @param {string} path @param {Query} [query] */
export const getJson = (path, query) => callApi("GET", path, { query });
/** @param {string} path @param {object} [json] */
export const postJson = (path, json) => callApi("POST", path, { json });

/** @param {File} file */
export function toFormData(file) {
  const formData = new FormData();
  formData.append("file", file);
  return formData;
}
