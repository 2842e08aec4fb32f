/** The filters, tests and methods that @huggingface/jinja lacks, or runs unlike Python. */
import type { Boxed } from './library';
import { box, contains, dictOf, entriesOf, equal, isTrue, isUndefined, itemsOf, listOf, str } from './values';

export interface Arguments {
  args: Boxed[];
  kwargs: Record<string, Boxed>;
}

/** Reaches any filter or test by name, ours or the library's. */
export interface Dispatch {
  filter(name: string, value: Boxed, given: Arguments): Boxed;
  test(name: string, value: Boxed, other: Boxed | undefined): boolean;
}

type Builtin = (value: Boxed, given: Arguments, dispatch: Dispatch) => Boxed;

// eslint-disable-next-line no-control-regex
const PYTHON_SPACE = /[\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]/;

const stripping =
  (left: boolean, right: boolean): Builtin =>
  (value, { args: [chars] }) => {
    const text = str(value);
    const goes = (at: number): boolean =>
      typeof chars?.value === 'string'
        ? chars.value.includes(text.charAt(at))
        : PYTHON_SPACE.test(text.charAt(at));
    let [start, end] = [0, text.length];
    while (left && start < end && goes(start)) start++;
    while (right && end > start && goes(end - 1)) end--;
    return box(text.slice(start, end));
  };

/** Follows a path such as `function.name`. */
function attributeOf(item: Boxed, path: Boxed | undefined): Boxed {
  const step = ({ value }: Boxed, key: string): Boxed => {
    const found: unknown = value instanceof Map ? value.get(key) : Array.isArray(value) && value[Number(key)];
    return found ? (found as Boxed) : box(undefined);
  };
  return path ? str(path).split('.').reduce(step, item) : item;
}

/** What `unique`, `min` and `max` compare an item by. */
function keyOf(item: Boxed, { args, kwargs }: Arguments): string | number {
  const key = attributeOf(item, args[1] ?? kwargs.attribute).value as string | number;
  return typeof key === 'string' && !isTrue(args[0] ?? kwargs.case_sensitive) ? key.toLowerCase() : key;
}

const extreme =
  (beats: (a: string | number, b: string | number) => boolean): Builtin =>
  (value, given) => {
    const [first = box(undefined), ...rest] = itemsOf(value);
    return rest.reduce((best, item) => (beats(keyOf(item, given), keyOf(best, given)) ? item : best), first);
  };

const selecting =
  (keeps: boolean, byAttribute: boolean): Builtin =>
  (value, { args }, dispatch) => {
    const [path, test, other] = byAttribute ? args : [undefined, ...args];
    const passes = (item: Boxed): boolean => (test ? dispatch.test(str(test), item, other) : isTrue(item));
    return listOf(isTrue(value) ? itemsOf(value).filter((x) => passes(attributeOf(x, path)) === keeps) : []);
  };

const length: Builtin = (boxed) =>
  box(
    typeof boxed.value === 'string'
      ? boxed.value.replace(/[\u{10000}-\u{10ffff}]/gu, '.').length
      : itemsOf(boxed).length,
  );

const orDefault: Builtin = (value, { args, kwargs }) =>
  isUndefined(value) || (isTrue(args[1] ?? kwargs.boolean) && !isTrue(value))
    ? (args[0] ?? kwargs.default_value ?? box(''))
    : value;

export const FILTERS: Record<string, Builtin> = {
  string: (value) => box(str(value)),
  trim: stripping(true, true),
  lower: (value) => box(str(value).toLowerCase()),
  upper: (value) => box(str(value).toUpperCase()),
  length,
  count: length,
  default: orDefault,
  d: orDefault,
  list: (value) => listOf([...itemsOf(value)]),
  first: (value) => itemsOf(value)[0] ?? box(undefined),
  last: (value) => itemsOf(value).at(-1) ?? box(undefined),
  items: (value) => listOf(entriesOf(value).map(([key, item]) => listOf([box(key), item]))),
  min: extreme((a, b) => a < b),
  max: extreme((a, b) => a > b),
  select: selecting(true, false),
  reject: selecting(false, false),
  selectattr: selecting(true, true),
  rejectattr: selecting(false, true),
  join(value, { args, kwargs }) {
    const texts = itemsOf(value).map((item) => str(attributeOf(item, args[1] ?? kwargs.attribute)));
    return box(texts.join(str(args[0] ?? kwargs.d ?? box(''))));
  },
  sum(value, { args, kwargs }) {
    const terms = itemsOf(value).map((item) => attributeOf(item, args[0] ?? kwargs.attribute));
    return box([args[1] ?? kwargs.start ?? box(0), ...terms].reduce((sum, x) => sum + Number(x.value), 0));
  },
  unique(value, given) {
    const seen = new Set<unknown>();
    return listOf(itemsOf(value).filter((item) => seen.size < seen.add(keyOf(item, given)).size));
  },
  map(value, { args: [filter, ...args], kwargs }, dispatch) {
    const mapped = (item: Boxed): Boxed => {
      if (filter) return dispatch.filter(str(filter), item, { args, kwargs });
      const found = attributeOf(item, kwargs.attribute);
      return isUndefined(found) ? (kwargs.default ?? found) : found;
    };
    return listOf(isTrue(value) ? itemsOf(value).map(mapped) : []);
  },
};

/** The tests that take an argument, which are also the operators of comparison. */
export const COMPARISONS: Record<string, (a: Boxed, b: Boxed) => boolean> = {
  '==': equal,
  eq: equal,
  equalto: equal,
  '!=': (a, b) => !equal(a, b),
  ne: (a, b) => !equal(a, b),
  in: (a, b) => contains(b, a),
  'not in': (a, b) => !contains(b, a),
  lt: (a, b) => (a.value as number) < (b.value as number),
  le: (a, b) => (a.value as number) <= (b.value as number),
  gt: (a, b) => (a.value as number) > (b.value as number),
  ge: (a, b) => (a.value as number) >= (b.value as number),
  sameas: (a, b) => a.type === b.type && a.value === b.value,
  divisibleby: (a, b) => Number(a.value) % Number(b.value) === 0,
};

const isIterable = (boxed: Boxed): boolean =>
  /^(Array|Tuple|String|Object|KeywordArguments|Undefined)Value$/.test(boxed.type);

export const TESTS: Record<string, (value: Boxed) => boolean> = {
  iterable: isIterable,
  sequence: isIterable,
  float: ({ type }) => type === 'FloatValue',
  number: ({ value }) => typeof value === 'number' || typeof value === 'boolean',
};

/** By the type of the value that they are called on. */
export const METHODS: Record<string, Record<string, Builtin>> = {
  StringValue: {
    strip: stripping(true, true),
    lstrip: stripping(true, false),
    rstrip: stripping(false, true),
    join: (value, { args: [items = box([])] }) => box(itemsOf(items).map(str).join(str(value))),
    format(value, { args, kwargs }) {
      let next = 0;
      const filled = str(value).replace(/\{\{|\}\}|\{([^{}]*)\}/g, (field, name: string | undefined) => {
        if (name === undefined) return field.charAt(0);
        const found = name === '' ? args[next++] : (kwargs[name] ?? args[Number(name)]);
        if (!found) throw new Error(`Cannot format the field ${field}`);
        return str(found);
      });
      return box(filled);
    },
  },
  ArrayValue: {
    append(value, { args }) {
      itemsOf(value).push(...args);
      return box(null);
    },
    pop(value, { args: [at] }) {
      const [item] = itemsOf(value).splice(Number(at?.value ?? -1), 1);
      if (!item) throw new Error('Cannot pop an item that the list does not have');
      return item;
    },
  },
};

export const dict = ({ args, kwargs }: Arguments): Boxed =>
  dictOf([...args.flatMap(entriesOf), ...Object.entries(kwargs)]);
