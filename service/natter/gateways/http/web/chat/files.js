// Makes a file that the user chose ready to be sent.

import { config } from "../shared/api.js";

const LONGEST_SIDE = 1568;
const PHOTO_BYTES = 300 << 10; // so that it still fits into an event, and several into a page of history

export const ACCEPTED = "image/*,application/pdf,text/*,.md,.csv,.tsv,.json,.yaml,.yml,.xml,.log";

/** `{name, blob}`, and for an image a `preview` URL to revoke. Throws if it cannot be sent. */
export async function prepare(file) {
  if (file.size === 0) throw new Error(`“${file.name}” is empty.`);
  if (file.type.startsWith("image/") && file.type !== "image/svg+xml") {
    const blob = await shrink(file);
    return { name: file.name, blob, preview: URL.createObjectURL(blob) };
  }
  const megabytes = (config.file_bytes / 2 ** 20).toLocaleString([], { maximumSignificantDigits: 3 });
  if (file.size > config.file_bytes) throw new Error(`“${file.name}” is larger than ${megabytes} MB.`);
  return { name: file.name, blob: file };
}

/** As a JPEG, upright and without its metadata. A camera's photo is larger than any model needs. */
async function shrink(file) {
  const image = await createImageBitmap(file).catch(() => {
    throw new Error(`“${file.name}” is not an image that this browser can read.`);
  });
  for (let scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height)); ; scale *= 0.75) {
    const canvas = new OffscreenCanvas(Math.ceil(image.width * scale), Math.ceil(image.height * scale));
    const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
    pen.fillRect(0, 0, canvas.width, canvas.height); // JPEG would turn what is transparent black
    pen.drawImage(image, 0, 0, canvas.width, canvas.height);
    const blob = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.8 });
    if (blob.size <= PHOTO_BYTES) return blob;
  }
}
