// Builds the page's elements. A string always becomes text, never markup.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function byId(id) {
  return document.getElementById(id);
}

export function labelled(text, control, className = "") {
  return element("label", { className }, element("span", {}, text), control);
}

export function meter(share) {
  const filled = element("div");
  filled.style.width = `${100 * share}%`;
  return element("div", { className: "meter" }, filled);
}

export function formatNumber(value, digits = 4) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e12)) {
    return Number(value.toPrecision(Math.min(digits, 3))).toExponential();
  }
  const isLong = size >= 10 ** digits;
  const rounding = isLong ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  return value.toLocaleString("en", rounding);
}

export function withUnit(number, unit) {
  return unit ? `${number} ${unit}` : number;
}

export function formatShare(share) {
  return `${(100 * share).toFixed(1)}%`;
}

export function bytesOfBase64(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  return bytes;
}

// A canvas of bytes [height, width, channels], which are grey, RGB or RGBA.
export function pictureCanvas(pixels, [height, width, channels]) {
  const picture = new ImageData(width, height);
  for (let at = 0; at < height * width; at++) {
    const colour = [0, 1, 2].map((part) => pixels[at * channels + (channels < 3 ? 0 : part)]);
    picture.data.set([...colour, 255], 4 * at);
  }
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(picture, 0, 0);
  return canvas;
}
