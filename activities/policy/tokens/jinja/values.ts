/** How Python prints, compares and iterates the interpreter's values. */
import { Environment, type Boxed } from './library';

const ESCAPES: Record<string, string> = { '\n': '\\n', '\r': '\\r', '\t': '\\t', '\\': '\\\\' };

export const box = (plain: unknown): Boxed => new Environment().set('value', plain);
export const listOf = (items: Boxed[]): Boxed => Object.assign(box([]), { value: items });
export const dictOf = (entries: [string, Boxed][]): Boxed =>
  Object.assign(box({}), { value: new Map(entries) });

export const isTrue = (boxed: Boxed | undefined): boolean => boxed?.__bool__().value ?? false;
export const isUndefined = ({ type }: Boxed): boolean => type === 'UndefinedValue';

export const entriesOf = ({ value }: Boxed): [string, Boxed][] =>
  value instanceof Map ? [...(value as Map<string, Boxed>)] : [];

export function itemsOf(boxed: Boxed): Boxed[] {
  const { type, value } = boxed;
  if (Array.isArray(value)) return value as Boxed[];
  if (typeof value === 'string') return Array.from(value, box);
  if (value instanceof Map || isUndefined(boxed)) return entriesOf(boxed).map(([key]) => box(key));
  throw new Error(`${type} is not iterable`);
}

export function equal(a: Boxed, b: Boxed): boolean {
  const [x, y] = [a.value, b.value];
  // Neither none nor an undefined name has a value.
  if (isUndefined(a) !== isUndefined(b)) return false;
  if (Array.isArray(x) && Array.isArray(y))
    return x.length === y.length && x.every((item, i) => equal(item as Boxed, y[i] as Boxed));
  if (x instanceof Map && y instanceof Map)
    return (
      x.size === y.size && entriesOf(a).every(([key, item]) => y.has(key) && equal(item, y.get(key) as Boxed))
    );
  return (typeof x === 'boolean' ? Number(x) : x) === (typeof y === 'boolean' ? Number(y) : y);
}

export function contains(whole: Boxed, part: Boxed): boolean {
  if (whole.value instanceof Map) return whole.value.has(part.value);
  if (typeof whole.value !== 'string') return itemsOf(whole).some((item) => equal(item, part));
  if (typeof part.value !== 'string') throw new Error(`Cannot look for ${part.type} in a string`);
  return whole.value.includes(part.value);
}

export function str(boxed: Boxed): string {
  if (isUndefined(boxed)) return '';
  return typeof boxed.value === 'string' ? boxed.value : repr(boxed);
}

function repr(boxed: Boxed): string {
  const { type, value } = boxed;
  if (type === 'NullValue') return 'None';
  if (type === 'FloatValue' && Number.isInteger(value)) return `${String(value)}.0`;
  if (typeof value === 'boolean') return value ? 'True' : 'False';
  if (typeof value === 'string') return quoted(value);
  if (Array.isArray(value)) return `[${itemsOf(boxed).map(repr).join(', ')}]`;
  if (!(value instanceof Map)) return String(value);
  const entries = entriesOf(boxed).map(([key, item]) => `${quoted(key)}: ${repr(item)}`);
  return `{${entries.join(', ')}}`;
}

function quoted(text: string): string {
  const quote = text.includes("'") && !text.includes('"') ? '"' : "'";
  return quote + text.replace(/[\n\r\t\\]/g, (c) => ESCAPES[c] ?? c).replaceAll(quote, `\\${quote}`) + quote;
}
