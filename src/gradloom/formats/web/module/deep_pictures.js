// A 16-bit PNG file on the scale that the model was trained with. A browser would keep the high
// byte of each value, which leaves 16 grey levels of a 12-bit picture. So the file is rewritten
// with 8 bits, and the browser still does the rest: interlacing, alpha and the EXIF orientation.

const PNG_SIGNATURE = [137, 80, 78, 71, 13, 10, 26, 10];
const PNG_CHANNELS = { 0: 1, 2: 3, 4: 2, 6: 4 }; // by colour type; an even count ends in alpha
// The first column, first row, column step and row step of each pass of Adam7 interlacing.
const ADAM7 = [
  [0, 0, 8, 8],
  [4, 0, 8, 8],
  [0, 4, 4, 8],
  [2, 0, 4, 4],
  [0, 2, 2, 4],
  [1, 0, 2, 2],
  [0, 1, 1, 2],
];

// Any other source is returned as it is.
export async function eightBit(source, ranges) {
  const range = ranges?.integer ?? (ranges?.float?.[1] > 1 ? ranges.float : undefined);
  if (!range || !(source instanceof Blob)) return source;
  const file = new Uint8Array(await source.arrayBuffer());
  const startsWith = (bytes) => bytes.every((byte, at) => file[at] === byte);
  if (startsWith([73, 73, 42, 0]) || startsWith([77, 77, 0, 42])) {
    throw new Error(`${source.name ?? "This"} is a TIFF file. Save it as a 16-bit PNG file.`);
  }
  if (!startsWith(PNG_SIGNATURE) || file[24] !== 16) return source;
  return narrowedPng(file, range).catch(() => {
    throw new Error(`${source.name ?? "This"} is a damaged PNG file. Save it again.`);
  });
}

async function narrowedPng(file, [black, white]) {
  const chunks = pngChunks(file);
  const named = (name) => chunks.filter((x) => x.name === name).map((x) => x.content);
  const header = named("IHDR")[0].slice();
  const [width, height] = [0, 4].map((at) => new DataView(header.buffer).getUint32(at));
  const channels = PNG_CHANNELS[header[9]];
  const clear = channels === 1 ? named("tRNS")[0] : undefined; // the one transparent grey
  const deep = await pipedBytes(named("IDAT"), new DecompressionStream("deflate"));

  const rows = [];
  let start = 0;
  for (const [left, top, across, down] of header[12] ? ADAM7 : [[0, 0, 1, 1]]) {
    const count = Math.ceil((width - left) / across) * channels;
    let above = [];
    for (let y = top; y < height && count > 0; y += down) {
      const row = deep.subarray(start + 1, start + 1 + 2 * count);
      if (row.length < 2 * count) throw new RangeError();
      unfilterRow(deep[start], row, above, 2 * channels);
      const narrow = new Uint8Array(1 + count); // its first byte, 0, means no filter
      for (let at = 0; at < count; at++) {
        const [high, low] = [row[2 * at], row[2 * at + 1]];
        if (channels % 2 === 0 && at % channels === channels - 1) narrow[1 + at] = high;
        else if (clear?.[0] === high && clear[1] === low) narrow[1 + at] = 255;
        else narrow[1 + at] = byteOfDeep(256 * high + low, black, white);
      }
      rows.push(narrow);
      above = row;
      start += 1 + row.length;
    }
  }
  header[8] = 8;
  return new Blob([
    Uint8Array.from(PNG_SIGNATURE),
    pngChunk("IHDR", header),
    ...named("eXIf").map((content) => pngChunk("eXIf", content)),
    pngChunk("IDAT", await pipedBytes(rows, new CompressionStream("deflate"))),
    pngChunk("IEND", []),
  ]);
}

// The sums of `as_bytes` in picture_depth.py. A clamped array rounds halves to even, as NumPy does.
const CLAMPED_BYTE = new Uint8ClampedArray(1);
function byteOfDeep(value, black, white) {
  const [level, span] = [value - black, white - black];
  CLAMPED_BYTE[0] =
    span > 255 ? Math.floor((level * 256) / (span + 1)) : Math.fround((level * 255) / span);
  return CLAMPED_BYTE[0];
}

// In place. Each byte is stored as its difference from a prediction by its neighbours.
function unfilterRow(filter, row, above, pixelBytes) {
  for (let at = 0; at < row.length; at++) {
    const left = at < pixelBytes ? 0 : row[at - pixelBytes];
    const up = above[at] ?? 0;
    if (filter === 1) row[at] += left;
    else if (filter === 2) row[at] += up;
    else if (filter === 3) row[at] += (left + up) >> 1;
    else if (filter === 4) row[at] += paeth(left, up, above[at - pixelBytes] ?? 0);
  }
}

function paeth(left, up, corner) {
  const distance = (value) => Math.abs(left + up - corner - value);
  if (distance(left) <= distance(up) && distance(left) <= distance(corner)) return left;
  return distance(up) <= distance(corner) ? up : corner;
}

// A chunk is a length, a name of four letters, the content, and a CRC-32 of the name and content.
function pngChunks(file) {
  const view = new DataView(file.buffer);
  const chunks = [];
  for (let at = PNG_SIGNATURE.length; at + 12 <= file.length; at += 12 + view.getUint32(at)) {
    const name = String.fromCharCode(...file.subarray(at + 4, at + 8));
    chunks.push({ name, content: file.subarray(at + 8, at + 8 + view.getUint32(at)) });
  }
  return chunks;
}

function pngChunk(name, content) {
  const chunk = new Uint8Array(12 + content.length);
  chunk.set(new TextEncoder().encode(name), 4);
  chunk.set(content, 8);
  let crc = -1;
  for (const byte of chunk.subarray(4, -4)) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  const view = new DataView(chunk.buffer);
  view.setUint32(0, content.length);
  view.setInt32(chunk.length - 4, ~crc);
  return chunk;
}

async function pipedBytes(parts, transform) {
  const stream = new Blob(parts).stream().pipeThrough(transform);
  return new Uint8Array(await new Response(stream).arrayBuffer());
}
