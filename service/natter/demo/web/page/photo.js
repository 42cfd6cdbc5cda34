// A camera's photo is larger than a NATS message, and than any model needs.

const LONGEST_SIDE = 1568;

/** The image as a JPEG `data:` URL of at most `maxBytes`, upright and without its metadata. */
export async function shrink(file, maxBytes) {
  const image = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const canvas = document.createElement("canvas");
  const longest = Math.max(image.width, image.height);
  for (let side = LONGEST_SIDE; side > 32; side *= 0.75) {
    const scale = Math.min(1, side / longest);
    canvas.width = Math.max(1, image.width * scale);
    canvas.height = Math.max(1, image.height * scale);
    const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
    pen.fillRect(0, 0, canvas.width, canvas.height); // JPEG would turn what is transparent black
    pen.drawImage(image, 0, 0, canvas.width, canvas.height);
    const url = canvas.toDataURL("image/jpeg", 0.8);
    if (url.length <= maxBytes) return url;
  }
  throw new Error(`${file.name} does not fit into a message.`);
}
