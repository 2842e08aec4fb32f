/** Routed experts: from an engine's base64, through files in the lease, to one `.npy`. In memory and in the lease they are int16. */
import { TrialError } from '../../../core/errors';
import type { PolicySpec } from '../../../core/request';
import type { StoredTokens } from '../../../core/tokens';

export type RoutingShape = NonNullable<PolicySpec['routed_experts']>;

const NPY_MAGIC = '\x93NUMPY';
const NPY_WIDTHS: Record<string, number> = { u1: 1, i1: 1, u2: 2, i2: 2, u4: 4, i4: 4, i8: 8 };

const refuse = (why: string): TrialError =>
  new TrialError(
    'policy_server',
    `The engine's routed experts are unusable: ${why}. Check policy.routed_experts against the model's config.`,
  );

function integers(bytes: Buffer, width: number): Int16Array {
  if (bytes.length % width !== 0) throw refuse(`${bytes.length} bytes are not a whole number of values`);
  const values = new Int16Array(bytes.length / width);
  for (let at = 0; at < values.length; at++) {
    const value = width === 1 ? bytes.readUInt8(at) : bytes.readIntLE(at * width, Math.min(width, 6));
    values[at] = value;
    if (values[at] !== value) throw refuse(`${value} is no expert's id`);
  }
  return values;
}

/** SGLang's form: int32 with no header. */
export const fromRawInt32 = (base64: string): Int16Array => integers(Buffer.from(base64, 'base64'), 4);

/** vLLM's form. */
export function fromNpy(base64: string, { layers, top_k }: RoutingShape): Int16Array {
  const bytes = Buffer.from(base64, 'base64');
  if (bytes.length < 12 || bytes.toString('latin1', 0, 6) !== NPY_MAGIC)
    throw refuse('they are not a .npy file');
  const dataStart = bytes[6] === 1 ? 10 + bytes.readUInt16LE(8) : 12 + bytes.readUInt32LE(8);
  const header = bytes.toString('latin1', 8, dataStart).replaceAll(' ', '');
  const width = NPY_WIDTHS[/'descr':'[<|](\w+)'/.exec(header)?.[1] ?? ''];
  if (width === undefined || header.includes("'fortran_order':True"))
    throw refuse('their type or order is unknown');
  const [, dimensions = ''] = /'shape':\(\d+,([\d,]*)\)/.exec(header) ?? [];
  if (dimensions !== `${layers},${top_k}`)
    throw refuse(`each row has the shape (${dimensions}), not (${layers},${top_k})`);
  return integers(bytes.subarray(dataStart), width);
}

/**
 * The rows from `held` up to `wanted`. Earlier rows are never replaced: they belong to the weights that sampled their tokens.
 * An older engine ignores the offset and sends all, and some send a row for the last token too.
 */
export function newRows(
  values: Int16Array,
  { layers, top_k }: RoutingShape,
  held: number,
  wanted: number,
): Int16Array {
  const width = layers * top_k;
  const rows = values.length / width;
  const start =
    [held, 0].find((offset) => rows === wanted - offset) ??
    [held, 0].find((offset) => rows === wanted - offset + 1);
  if (start === undefined)
    throw refuse(
      `there are ${+rows.toFixed(2)} rows of ${layers} × ${top_k}, where ${wanted - held} are due`,
    );
  return values.subarray((held - start) * width, (wanted - start) * width);
}

/** The first `rows` rows of these chunks as a `.npy` file, with one byte a value if that is enough. */
export function toNpy(
  chunks: Buffer[],
  rows: number,
  { layers, top_k }: RoutingShape,
): { file: Buffer; description: NonNullable<StoredTokens['routed_experts']> } {
  const values = new Int16Array(rows * layers * top_k);
  const bytes = Buffer.from(values.buffer);
  chunks.reduce((at, chunk) => (at < bytes.length ? at + chunk.copy(bytes, at) : at), 0);
  const fitsByte = values.every((value) => value >= 0 && value < 256);
  const fields = `{'descr': '${fitsByte ? '|u1' : '<i2'}', 'fortran_order': False, 'shape': (${rows}, ${layers}, ${top_k}), }`;
  // Version 1.0, with the data at byte 128.
  const header = Buffer.from(`${NPY_MAGIC}\x01\x00\x76\x00${fields.padEnd(117)}\n`, 'latin1');
  return {
    file: Buffer.concat([header, fitsByte ? new Uint8Array(values) : bytes]),
    description: { shape: [rows, layers, top_k], dtype: fitsByte ? 'uint8' : 'int16' },
  };
}
