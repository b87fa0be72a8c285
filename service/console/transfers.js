// Uploads and downloads. An upload's progress and outcome stay visible when the user navigates to another page.

import { buildUrl, getJson, sendRequest } from "./api.js";
import { createButton, showToast } from "./components.js";
import { h, setChildren } from "./dom.js";
import { formatPercent } from "./format.js";
import { substituteLabels } from "./labels.js";

const OBJECT_URL_LIFETIME_MS = 60000; // long enough for the browser to save a download

export const isUploading = () => Boolean(document.querySelector("#uploads progress"));

/**
 * Runs `send` with a progress bar. Until `pageSignal` aborts, returns its result or throws its error. Afterwards,
 * shows `describe(result)` or the error as a dismissible notice, and returns undefined.
 * @param {string} name @param {AbortSignal} pageSignal @param {(control: UploadControl) => Promise<any>} send
 * @param {(result: any) => Child} describe
 */
export async function trackUpload(name, pageSignal, send, describe) {
  await getJson("session"); // a browser does not expose a 401 that arrives in mid-upload
  const controller = new AbortController();
  const progressBar = h("progress", { "aria-label": `Upload of ${name}`, value: 0 });
  const status = h("span", `Uploading ${name}`);
  const stopButton = createButton("Stop", () => controller.abort());
  const card = h("div.card", h("div.row.spread", status, stopButton), progressBar);
  /** @param {number | null} fraction */
  function onProgress(fraction) {
    if (fraction === null) return setChildren(status, `The link is down. ${name} will go on from where it stopped.`);
    progressBar.value = fraction;
    setChildren(status, fraction < 1 ? `Uploading ${name}, ${formatPercent(fraction)}` : `Checking ${name}…`);
  }
  /** @param {string} kind @param {Child} content */
  function showNotice(kind, content) {
    const notice = h(`div.row.spread.notice.${kind}`, { role: "alert" }, h("span", content));
    notice.append(createButton("Dismiss", () => notice.remove()));
    card.before(notice);
  }
  const preventUnload = (/** @type {Event} */ event) => event.preventDefault();
  document.querySelector("#uploads").append(card);
  addEventListener("beforeunload", preventUnload);
  try {
    const result = await send({ signal: controller.signal, onProgress });
    return pageSignal.aborted ? showNotice("success", describe(result)) : result;
  } catch (error) {
    if (!pageSignal.aborted) throw error;
    showNotice("error", `${name} was not taken. ${substituteLabels(error.message)}`);
  } finally {
    removeEventListener("beforeunload", preventUnload);
    card.remove();
  }
}

/** Uses XHR, because a failed native download is not observable. @param {string} path @param {Query} [query] */
export async function downloadFile(path, query, method = "GET", /** @type {File} */ body = undefined) {
  const xhr = await sendRequest(method, path, { query, body, responseType: "blob" });
  const [, filename] = xhr.getResponseHeader("Content-Disposition").match(/filename\*=UTF-8''(.*)/);
  const href = URL.createObjectURL(xhr.response);
  h("a", { href, download: decodeURIComponent(filename) }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}

/** @param {Child} content @param {string} path @param {Query} [query] */
export function createDownloadLink(content, path, query) {
  const link = h("a.button", { href: buildUrl(path, query), download: true }, content);
  link.onclick = async (event) => {
    event.preventDefault();
    if (link.ariaBusy) return;
    link.ariaBusy = "true";
    await downloadFile(path, query).catch((error) => showToast(`Nothing was downloaded. ${error.message}`, "error"));
    link.ariaBusy = null;
  };
  return link;
}
