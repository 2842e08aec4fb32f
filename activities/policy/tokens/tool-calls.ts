/** Finds the calls in a sampled reply, in time that is linear in its length. */
import type { ToolFormat } from '../../../core/request';
import type { Message } from '../../../core/trajectory';
import { SYNTAXES, type Call, type Syntax } from './tool-syntaxes';

/** Bounds the work on a reply that repeats the closing tag without end. */
const MAX_CLOSING_TAGS = 32;
/** Keeps the arguments of a malformed call from parsing, even where the JSON is whole and only a tag is missing. */
const MALFORMED = '<tool_call>';

/** A sampled reply as a chat message. A malformed call stays a call, with arguments that do not parse. */
export function parseReply(text: string, format: ToolFormat, tools: object[], turn: number): Message {
  const { content, calls } = findCalls(text, format, tools);
  if (calls.length === 0) return { role: 'assistant', content: text };
  return {
    role: 'assistant',
    content: content.trim(),
    tool_calls: calls.map((call, i) => ({
      id: `call_${turn}_${i}`,
      type: 'function',
      function: { name: call.name, arguments: call.arguments },
    })),
  };
}

/** The calls outside reasoning, and the text that is left without them. */
export function findCalls(
  text: string,
  format: ToolFormat,
  tools: object[],
): { content: string; calls: Call[] } {
  const syntax = SYNTAXES[format];
  const patterns = Object.entries({
    think: /<\/?think>/,
    open: syntax.open,
    bare: syntax.bare,
    frame: syntax.frame,
  });
  const tags = new RegExp(
    patterns.flatMap(([kind, tag]) => (tag ? `(?<${kind}>${tag.source})` : [])).join('|'),
    'g',
  );
  const closers = new RegExp(syntax.close, 'g');
  const lastClose = syntax.bare ? ([...text.matchAll(closers)].at(-1)?.index ?? -1) : -1;
  const lastThought = text.lastIndexOf('</think>');
  const opening = text.length - text.trimStart().length;
  let calls: Call[] = [];
  let content = '';
  let copied = 0;
  let reasoned = false;
  for (let tag = tags.exec(text); tag; tag = tags.exec(text)) {
    const { think, bare, frame } = tag.groups ?? {};
    if (think === undefined) {
      // With neither of its tags it may be a quotation.
      if (bare && tag.index > lastClose) continue;
      content += text.slice(copied, tag.index);
      if (!frame) {
        const { read, end } = readBody(text, bare ? tag.index : tags.lastIndex, syntax, closers, tools);
        for (const call of read) calls.push(call);
        tags.lastIndex = end;
      }
      copied = tags.lastIndex;
    } else if (think === '<think>') {
      const end = tag.index < lastThought ? text.indexOf('</think>', tag.index) : -1;
      // Unclosed, it is reasoning that was cut off if it opens the reply, and otherwise a mention of the tag.
      if (end < 0 && tag.index === opening) break;
      if (end >= 0) [tags.lastIndex, reasoned] = [end, true];
    } else if (!reasoned) {
      // The prompt opened the reasoning, so all that came before was part of it.
      [calls, content, copied, reasoned] = [[], '', 0, true];
    }
  }
  return { content: content + text.slice(copied), calls };
}

function readBody(
  text: string,
  start: number,
  syntax: Syntax,
  closers: RegExp,
  tools: object[],
): { read: Call[]; end: number } {
  let firstEnd: number | undefined;
  closers.lastIndex = start;
  // An argument may hold the closing tag, so later ones get their chance.
  for (let tries = 0; tries < MAX_CLOSING_TAGS; tries++) {
    const close = closers.exec(text);
    if (!close) break;
    const read = syntax.read(text.slice(start, close.index).trim(), tools);
    if (read) return { read, end: closers.lastIndex };
    firstEnd ??= closers.lastIndex;
    if (close.index === text.length) break;
  }
  // All that an unclosed call has swallowed belongs to it: a call quoted in its arguments must not run.
  const end = firstEnd ?? text.length;
  const body = text.slice(start, end);
  return { read: [{ name: syntax.name.exec(body)?.[1]?.trim() ?? '', arguments: MALFORMED + body }], end };
}
