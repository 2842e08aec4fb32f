/** Brings what programs send into the one form that chat templates take. */
import { InputError } from '../../core/errors';
import type { Message } from '../../core/trajectory';
import type { Said, Signature, ToolCall } from './dialects/dialect';

export interface Line {
  role: 'system' | 'user' | 'assistant' | 'tool';
  text: string;
  reasoning: string;
  calls: ToolCall[];
  answers: string | undefined;
}

const BLANK = { reasoning: '', calls: [], answers: undefined };

const joined = (...texts: string[]): string => texts.filter(Boolean).join('\n\n');

/** A tool that the policy called may give an image. Refusing that would end the run, since it stays in the history. */
function textIn({ content }: Said, isToolOutput: boolean): string {
  if (typeof content === 'string') return content;
  const texts = (content ?? []).map(({ type, text }) => {
    if (text !== undefined) return text;
    if (isToolOutput) return `[Content of the type "${type}" was left out: this model reads only text.]`;
    throw new InputError(
      `The policy reads only text, and this request has content of the type ${JSON.stringify(type)}.`,
    );
  });
  return joined(...texts);
}

/** Templates want one system message, at the start, and roles that take turns. */
export function tidy(said: Said[]): Line[] {
  const lines: Line[] = [];
  let followsCall = false;
  for (const piece of said) {
    const last = lines.at(-1);
    const isInstruction = piece.role === 'system' || piece.role === 'developer';
    const role = !isInstruction
      ? (piece.role as Line['role'])
      : (last?.role ?? 'system') === 'system'
        ? 'system'
        : 'user';
    // A program that shortens text may leave half a surrogate pair.
    const text = textIn(piece, role === 'tool' || (followsCall && role === 'user')).replace(
      /\p{Cs}/gu,
      '\uFFFD',
    );
    if (isInstruction && text === '') continue;
    const line =
      last?.role === role && role !== 'tool'
        ? last
        : { role, text: '', reasoning: '', calls: [], answers: piece.answers };
    if (line !== last) lines.push(line);
    line.text = joined(line.text, text);
    line.reasoning = joined(line.reasoning, piece.reasoning ?? '');
    for (const call of piece.calls ?? []) line.calls.push(call);
    if (role === 'assistant') followsCall = line.calls.length > 0;
  }
  if (lines.length === 0) throw new InputError('The request has no messages.');
  const turns: Line[][] = [];
  for (const line of lines) {
    if (line.role === 'assistant' || turns.length === 0) turns.push([]);
    turns.at(-1)?.push(line);
  }
  return turns.flatMap(withAnswersInOrder);
}

/**
 * Gives each call one answer, in order, and makes any other the user's words. Programs list answers as their tools finish,
 * most templates leave out the ids, and endpoints refuse a stray or a missing one.
 */
function withAnswersInOrder(turn: Line[]): Line[] {
  const calls = turn[0]?.role === 'assistant' ? turn[0].calls : [];
  const [ids, left] = [
    new Set(calls.map(({ id }) => id)),
    new Set(turn.filter(({ role }) => role === 'tool' || role === 'user')),
  ];
  const given = turn.filter(({ role }) => role === 'tool').reverse();
  const [byId, unnamed] = [
    new Map(given.map((line) => [line.answers, line])),
    given.filter(({ answers = '' }) => !ids.has(answers)),
  ];
  const answers = calls.map(({ id }): Line => {
    const line = byId.get(id) ?? unnamed.pop();
    byId.delete(id);
    if (line) left.delete(line);
    return { ...BLANK, role: 'tool', text: line?.text ?? '[This call was not answered.]', answers: id };
  });
  const words = [...left].map(({ text }) => text).filter(Boolean);
  const rest: Line[] = left.size > 0 ? [{ ...BLANK, role: 'user', text: words.join('\n\n') }] : [];
  return [...turn.filter(({ role }) => role === 'system' || role === 'assistant'), ...answers, ...rest];
}

export function messageOf({ role, text, reasoning, calls, answers }: Line): Message {
  const tool_calls = calls.map(({ id, ...call }) => ({ id, type: 'function', function: call }));
  return {
    role,
    content: text,
    ...(reasoning !== '' && { reasoning_content: reasoning }),
    ...(calls.length > 0 && { tool_calls }),
    ...(role === 'tool' && { tool_call_id: answers ?? '' }),
  };
}

export const toolOf = ({ name, description, parameters }: Signature): Record<string, unknown> => ({
  type: 'function',
  function: {
    name,
    description: description ?? '',
    parameters: parameters ?? { type: 'object', properties: {} },
  },
});
