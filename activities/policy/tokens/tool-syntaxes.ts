/** How each family of models writes a call. Every pattern here must take time linear in the text. */
import type { ToolFormat } from '../../../core/request';
import { asObject, jsonEnd, parseObject, typeArguments } from './tool-arguments';

export interface Call {
  name: string;
  arguments: string;
  /** The model's own id for it, in a format that has one. */
  id?: string;
}

export interface Syntax {
  /** What opens a call. Its body follows. */
  open: RegExp;
  /** What ends the body. It may match the end of the text. */
  close: RegExp;
  /** How a body begins, if that and the closing tag mark a call clearly enough to do without the opening tag. */
  bare?: RegExp;
  /** Markup around a run of calls, which is no part of the reply's content. */
  frame?: RegExp;
  /** Finds the tool's name, even in a malformed body. */
  name: RegExp;
  /** Undefined unless all of the body is well formed. */
  read(body: string, tools: object[]): Call[] | undefined;
}

const TOOL_CALL = { open: /<tool_call>/, close: /<\/tool_call>/ };
const JSON_NAME = /"name"\s*:\s*"([^"\n]*)"/;

export const SYNTAXES: Record<ToolFormat, Syntax> = {
  hermes: { ...TOOL_CALL, name: JSON_NAME, read: (body) => readJsonCall(body, ['arguments']) },
  qwen3_coder: {
    ...TOOL_CALL,
    name: /<function=([^<>\n]*)/,
    bare: /<function=[^<>\n]+>\s*<(?:parameter=|\/function>)/,
    read: readQwenCoder,
  },
  glm: { ...TOOL_CALL, name: /^\s*([^\s<]*)/, read: readGlm },
  llama3: {
    // Without its tag, a call is told from other JSON by starting the answer with a name and parameters.
    open: /<\|python_tag\|>|(?=\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"\n]*"\s*,\s*"(?:parameters|arguments)")(?<=(?:^|<\/think>)\s*)/,
    close: /$/,
    name: JSON_NAME,
    read: readLlama,
  },
  harmony: {
    // The recipient comes before the channel in the template, and after it in what the model samples.
    open: /(?:^|<\|start\|>assistant)(?:<\|channel\|>\w+)? to=|<\|channel\|>\w+ to=/,
    close: /<\|(?:call|end)\|>|$/,
    name: /^(?:functions\.)?([^\s<]*)/,
    read: (body) =>
      readNamedJson(/^(?:functions\.)?(?<name>[^\s<]+)(?=[\s<])[^{]{0,200}?<\|message\|>/, body),
  },
  deepseek_v3: {
    open: /<｜tool▁call▁begin｜>/,
    close: /<｜tool▁call▁end｜>/,
    frame: /<｜tool▁calls▁(?:begin|end)｜>/,
    name: /^(?:function<｜tool▁sep｜>)?([^\s<]*)/,
    // V3 and R1 put the arguments in a fenced block, and V3.1 does not.
    read: (body) =>
      body.endsWith('```')
        ? readNamedJson(/^function<｜tool▁sep｜>(?<name>[^\s<]+)\s+```(?:json)?/, body.slice(0, -3))
        : readNamedJson(/^(?<name>[^\s<]+)\s*<｜tool▁sep｜>/, body),
  },
  deepseek_dsml: {
    // V4.1 has a space after the mark, and V3.2 and V4 have none.
    open: /<｜DSML｜ ?invoke\b/,
    close: /<\/｜DSML｜ ?invoke>/,
    frame: /<\/?｜DSML｜ ?(?:function_|tool_)?calls>/,
    name: /^\s*name="([^"\n]*)/,
    read: readDsml,
  },
  kimi_k2: {
    open: /<\|tool_call_begin\|>/,
    close: /<\|tool_call_end\|>/,
    frame: /<\|tool_calls_section_(?:begin|end)\|>/,
    name: /^\s*(?:functions\.)?([^\s<:]*)/,
    read: (body) =>
      readNamedJson(/^(?<id>(?:functions\.)?(?<name>[^\s<]+):\d+)\s*<\|tool_call_argument_begin\|>/, body),
  },
  kimi_k3: {
    open: /<\|open\|>call\b/,
    close: /<\|close\|>call<\|sep\|>/,
    frame: /<\|(?:open|close)\|>tools<\|sep\|>/,
    name: /^\s*tool="([^"\n]*)/,
    read: readKimiK3,
  },
};

const callOf = (name: unknown, values: object | undefined, id?: string): Call[] | undefined =>
  typeof name === 'string' && values ? [{ name, arguments: JSON.stringify(values), id }] : undefined;

/** An object with the name, and the arguments under one of `keys`. */
function readJsonCall(text: string, keys: string[]): Call[] | undefined {
  const { name, ...rest } = parseObject(text) ?? {};
  const given = Object.keys(rest).length === 0 ? {} : keys.map((key) => rest[key]).find(Boolean);
  return callOf(name, typeof given === 'string' ? parseObject(given) : asObject(given));
}

/** A header with the name, then the arguments. */
function readNamedJson(header: RegExp, body: string): Call[] | undefined {
  const match = header.exec(body);
  return match
    ? callOf(match.groups?.name, parseObject(body.slice(match[0].length)), match.groups?.id)
    : undefined;
}

/** One object or several, with semicolons or whitespace between them. */
function readLlama(body: string): Call[] | undefined {
  const calls: Call[] = [];
  const next = /[^\s;]/g;
  for (let start = next.exec(body); start; start = next.exec(body)) {
    next.lastIndex = jsonEnd(body, start.index);
    const read = readJsonCall(body.slice(start.index, next.lastIndex), ['parameters', 'arguments']);
    if (!read) return undefined;
    calls.push(...read);
  }
  return calls.length > 0 ? calls : undefined;
}

function readQwenCoder(body: string, tools: object[]): Call[] | undefined {
  const [, name, rest = ''] = /^<function=([^<>\n]+)>(.*)<\/function>$/s.exec(body) ?? [];
  // The format puts each value on lines of its own. Any other whitespace is the value's.
  const pair = /\s*<parameter=(?<key>[^<>\n]+)>\n?(?<value>.*?)\n?<\/parameter>(?=\s*(?:<parameter=|$))/gsy;
  return readPairs(name, rest, pair, /<parameter=[^<>\n]+>/, tools);
}

function readGlm(body: string, tools: object[]): Call[] | undefined {
  const [, name, rest = ''] = /^([\w.:/-]+)(.*)$/s.exec(body) ?? [];
  const pair =
    /\s*<arg_key>(?<key>[^<>]+)<\/arg_key>\s*<arg_value>(?<value>.*?)<\/arg_value>(?=\s*(?:<arg_key>|$))/gsy;
  return readPairs(name, rest, pair, /<arg_key>[^<>]+<\/arg_key>/, tools);
}

function readDsml(body: string, tools: object[]): Call[] | undefined {
  const [, name, rest = ''] = /^name="([^"\n]+)">(.*)$/s.exec(body) ?? [];
  const pair =
    /\s*<｜DSML｜ ?parameter name="(?<key>[^"\n]+)"(?: string="(?<type>true|false)")?>(?<value>.*?)<\/｜DSML｜ ?parameter>(?=\s*(?:<｜DSML｜ ?parameter |$))/gsy;
  return readPairs(name, rest, pair, /<｜DSML｜ ?parameter name="/, tools);
}

function readKimiK3(body: string, tools: object[]): Call[] | undefined {
  const [, name, rest = ''] = /^tool="([^"\n]+)"(?: index="\d+")?<\|sep\|>(.*)$/s.exec(body) ?? [];
  const json = /^<\|open\|>json type="object"<\|sep\|>(.*)<\|close\|>json<\|sep\|>$/s.exec(rest)?.[1];
  if (json !== undefined) return callOf(name, parseObject(json));
  const pair =
    /\s*<\|open\|>argument key="(?<key>[^"\n]+)"(?: type="(?<type>\w+)")?<\|sep\|>(?<value>.*?)<\|close\|>argument<\|sep\|>(?=\s*(?:<\|open\|>argument |$))/gsy;
  return readPairs(name, rest, pair, /<\|open\|>argument key="/, tools);
}

/** `pair` finds a `key` and a `value`, and the value's `type` in a format that states it. */
function readPairs(
  name: string | undefined,
  text: string,
  pair: RegExp,
  opener: RegExp,
  tools: object[],
): Call[] | undefined {
  if (name === undefined || text.replace(pair, '').trim() !== '') return undefined;
  const pairs = [...text.matchAll(pair)].map(({ groups: { key = '', value = '', type } = {} }) => ({
    key: key.trim(),
    text: value,
    isString: type === undefined ? undefined : type === 'true' || type === 'string',
  }));
  // A value that holds another's opener has lost its own closing tag.
  if (pairs.some((each) => opener.test(each.text))) return undefined;
  return callOf(name.trim(), typeArguments(pairs, name.trim(), tools));
}
