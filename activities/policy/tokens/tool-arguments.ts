type Json = Record<string, unknown>;

/** An argument of a format that writes them all as bare text. */
export interface BareArgument {
  key: string;
  text: string;
  /** Undefined unless the call says. */
  isString: boolean | undefined;
}

/** JSON.parse takes any depth, but JSON.stringify and every walk over the value would overflow the stack. */
const MAX_DEPTH = 500;

const PYTHON_WORDS: Record<string, string> = { True: 'true', False: 'false', None: 'null' };
/** A string need not be closed, so that no search fails after reading all the rest. */
const PYTHON_TOKEN = /'((?:[^'\\]|\\.)*)('?)|"(?:[^"\\]|\\.)*"?|True|False|None/gs;

export function asObject(value: unknown): Json | undefined {
  return typeof value === 'object' && value !== null && !Array.isArray(value) ? (value as Json) : undefined;
}

export function parseObject(text: string): Json | undefined {
  return asObject(parseJson(text));
}

/**
 * Types arguments as the call says, or else by the tool's schema. A value that may be a string stays one, and so does one
 * that does not parse, for the tool's validation to report.
 */
export function typeArguments(pairs: BareArgument[], name: string, tools: object[]): Json {
  const tool = tools
    .map((entry) => asObject(asObject(entry)?.function ?? entry))
    .find((entry) => entry?.name === name);
  const properties = asObject(asObject(tool?.parameters)?.properties);
  return Object.fromEntries(
    pairs.map(({ key, text, isString }) => {
      const schema = asObject(properties?.[key]);
      if (isString ?? (!schema || allowsString(schema))) return [key, text];
      // Qwen's templates write booleans, and some of them lists, the Python way, so its models do.
      const value = parseJson(pythonAsJson(text));
      return [key, value === undefined ? text : value];
    }),
  );
}

/** JSON stays as it is. */
function pythonAsJson(text: string): string {
  return text.replace(PYTHON_TOKEN, (token, body: string | undefined, closer: string) => {
    if (body === undefined || closer === '') return PYTHON_WORDS[token] ?? token;
    return `"${body.replace(/\\.|"/gs, (part) => (part === '"' ? '\\"' : part === "\\'" ? "'" : part))}"`;
  });
}

function allowsString(schema: Json): boolean {
  if ([schema.type].flat().includes('string')) return true;
  if ([schema.enum, schema.const].flat().some((value) => typeof value === 'string')) return true;
  return [schema.anyOf, schema.oneOf, schema.allOf].flat().some((option) => {
    const inner = asObject(option);
    return inner !== undefined && allowsString(inner);
  });
}

/** Where the brackets that open at `start` are closed, else the end of the text. -1 if they nest too deep. */
function scan(text: string, start: number): number {
  let [depth, isQuoted] = [0, false];
  for (let at = start; at < text.length; at++) {
    const char = text[at];
    if (char === '"') isQuoted = !isQuoted;
    else if (isQuoted) at += char === '\\' ? 1 : 0;
    else if ((char === '{' || char === '[') && ++depth > MAX_DEPTH) return -1;
    else if ((char === '}' || char === ']') && --depth === 0) return at + 1;
  }
  return text.length;
}

/** Where the object or list at `start` ends, if it is one. */
export function jsonEnd(text: string, start: number): number {
  const end = scan(text, start);
  return end < 0 ? text.length : end;
}

/** Undefined if a model's text is not JSON, or nests too deep to be handled. */
export function parseJson(text: string): unknown {
  try {
    const value: unknown = JSON.parse(text);
    return scan(text, 0) < 0 ? undefined : value;
  } catch {
    return undefined;
  }
}
