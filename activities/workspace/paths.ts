import { isUtf8 } from 'node:buffer';

/** A file name as a string, without loss: each high byte of one that is not UTF-8 becomes U+DC80 and up, as in Python. */
export function decodePath(bytes: Buffer): string {
  return isUtf8(bytes)
    ? bytes.toString()
    : String.fromCharCode(...[...bytes].map((byte) => (byte < 0x80 ? byte : 0xdc00 + byte)));
}

/** Splits NUL-terminated fields. */
export function fieldsOf(bytes: Buffer): Buffer[] {
  const fields: Buffer[] = [];
  for (let start = 0, end; (end = bytes.indexOf(0, start)) >= 0; start = end + 1)
    fields.push(bytes.subarray(start, end));
  return fields;
}

/** The fields before the first empty one, and those after it. */
export function splitAtEmpty(fields: Buffer[]): [Buffer[], Buffer[]] {
  const at = fields.findIndex((field) => field.length === 0);
  return at < 0 ? [fields, []] : [fields.slice(0, at), fields.slice(at + 1)];
}

/** NUL-terminated paths, from strings that have a character for each byte. */
export const listOf = (paths: Iterable<string>): Buffer =>
  Buffer.from([...paths].map((path) => `${path}\0`).join(''), 'latin1');
