// A client of the tus protocol. Files are sent in chunks, so that a lost connection or a reload costs at most one.

import { callApi, sendRequest } from "../api.js";
import { sumBytes } from "./files.js";

const TUS_HEADERS = { "Tus-Resumable": "1.0.0" };
const CHUNK_BYTES = 32e6;
const RETRY_DELAY_MS = 3000;
const RETRYABLE_STATUSES = [0, 408, 409, 502, 503, 504];

/** The localStorage key of a file's upload id. Two mosaics can share a name and a size. @param {File} file */
const getStorageKey = ({ name, size, lastModified }) => `upload ${size} ${lastModified} ${name}`;
/** @param {XMLHttpRequest} xhr */
const getOffset = (xhr) => Number(xhr.getResponseHeader("Upload-Offset"));

/** @param {File} file */
export const hasUploadId = (file) => getStorageKey(file) in localStorage;
/** @param {string} id */
export const deleteUpload = (id) => callApi("DELETE", `uploads/${id}`, { headers: TUS_HEADERS });

/**
 * Retains these files' upload ids, and deletes those of the previous survey. A survey that fails releases its uploads,
 * so that submitting the same files again sends no bytes.
 * @param {File[]} files
 */
export function retainUploadIds(files) {
  const retained = new Set(files.map(getStorageKey));
  for (const key of JSON.parse(localStorage.surveyed ?? "[]")) if (!retained.has(key)) localStorage.removeItem(key);
  localStorage.surveyed = JSON.stringify([...retained]);
}

/** Returns upload ids. Progress is null while offline. @param {File[]} files @param {UploadControl} control */
export async function uploadFiles(files, { signal, onProgress }) {
  const [ids, totalBytes] = [/** @type {string[]} */ ([]), sumBytes(files)];
  let sentBytes = 0;
  for (const file of files) {
    const key = getStorageKey(file);
    if (ids.includes(localStorage[key])) localStorage.removeItem(key); // two of the files have the same key
    ids.push(
      await uploadFile(file, signal, (bytes) => onProgress(bytes === null ? null : (sentBytes + bytes) / totalBytes)),
    );
    sentBytes += file.size;
  }
  return ids;
}

/** @param {File} file @param {AbortSignal} signal @param {(bytes: number | null) => void} onBytes */
async function uploadFile(file, signal, onBytes) {
  for (;;) {
    try {
      let { id, offset } = (await findUpload(file, signal)) ?? (await createUpload(file, signal));
      while (offset < file.size) {
        const body = file.slice(offset, offset + CHUNK_BYTES, "application/offset+octet-stream");
        const headers = { ...TUS_HEADERS, "Upload-Offset": String(offset), "Content-Type": body.type };
        const onProgress = (/** @type {number} */ fraction) => onBytes(offset + fraction * body.size);
        offset = getOffset(await sendRequest("PATCH", `uploads/${id}`, { body, headers, signal, onProgress }));
      }
      return id;
    } catch (error) {
      if (signal.aborted || !RETRYABLE_STATUSES.includes(error.status) || error.type === "disk-full") throw error;
      await file.slice(0, 1).arrayBuffer(); // throws if the file was modified or deleted, which also gives status 0
      onBytes(null);
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
  }
}

/** @param {File} file @param {AbortSignal} signal */
async function findUpload(file, signal) {
  const id = localStorage.getItem(getStorageKey(file));
  try {
    return (
      id && { id, offset: getOffset(await sendRequest("HEAD", `uploads/${id}`, { headers: TUS_HEADERS, signal })) }
    );
  } catch (error) {
    if (error.status !== 404) throw error;
  }
}

/** @param {File} file @param {AbortSignal} signal */
async function createUpload(file, signal) {
  const encodedName = btoa(String.fromCharCode(...new TextEncoder().encode(file.name)));
  const headers = { ...TUS_HEADERS, "Upload-Length": String(file.size), "Upload-Metadata": `filename ${encodedName}` };
  const id = (await sendRequest("POST", "uploads", { headers, signal })).getResponseHeader("Location").split("/").pop();
  localStorage.setItem(getStorageKey(file), id);
  return { id, offset: 0 };
}
