/**
 * Finds which of the policy's replies a program's request goes on from.
 *
 * Programs rewrite replies, so one is known by the ids that we gave its tool calls, or else by its words. All that came before it
 * must match too. The policy then sees the conversation as it was sampled, with only the new messages added.
 */
import { createHash } from 'node:crypto';
import { z } from 'zod';
import { InputError } from '../../core/errors';
import { jsonOrNull } from '../../core/parse';
import { messagesAlong, nodesIn, pathTo, type Node } from '../../core/sequences';
import { textOf, type Entry, type EntryData, type Reply } from '../../core/trajectory';
import type { PolicyRequest } from '../policy/policy';
import type { Asked, Said, Told } from './dialects/dialect';
import { messageOf, tidy, toolOf, type Line } from './tidy';

type Request = EntryData['request'];

const text = z.string().catch('');
const sampledSchema = z.object({
  reasoning_content: text,
  reasoning: text,
  tool_calls: z
    .array(
      z.object({
        id: text,
        function: z.object({ name: text, arguments: z.unknown().optional() }).catch({ name: '' }),
      }),
    )
    .catch([]),
});
const turnMetadataSchema = z.object({ request_kind: z.string() });

/** An engine gives reasoning as part of the text, where a program would take it for the answer. */
function splitThought(content: string): { thought: string; answer: string } {
  const start = content.trimStart();
  if (!start.startsWith('<think>')) return { thought: '', answer: content };
  const end = start.indexOf('</think>');
  return {
    thought: start.slice('<think>'.length, end < 0 ? undefined : end).trim(),
    answer: end < 0 ? '' : start.slice(end + '</think>'.length).trimStart(),
  };
}

type Words = Pick<Line, 'text' | 'reasoning' | 'calls'>;

const identityOf = ({ text: words, calls }: Words): string =>
  calls.length > 0
    ? `calls ${calls.map(({ id }) => id).join(' ')}`
    : splitThought(words).answer.replace(/\s+/g, '');

const verbatim = ({ text: words, reasoning, calls }: Words): string =>
  JSON.stringify([words, reasoning, calls.map((call) => [call.name, call.arguments])]);

/** What Claude Code and Codex say of their own calls. */
function purposeIn(headers: Record<string, string>): Request['purpose'] {
  const kind = turnMetadataSchema.safeParse(jsonOrNull(headers['x-codex-turn-metadata'] ?? '')).data
    ?.request_kind;
  if (/compact/.test(kind ?? '')) return 'summary';
  return 'x-claude-code-agent-id' in headers || 'x-openai-subagent' in headers ? 'subagent' : undefined;
}

const wordsOf = ({ messages }: Request): string =>
  messages.map(({ content }) => (typeof content === 'string' ? content : '')).join('');

/** Whether a new conversation is the agent's own rather than the one that `first` opened: it asks again, or follows a title. */
export function supersedes(request: Request, first: Request): boolean {
  const opens = ({ after, purpose, messages }: Request): boolean =>
    after === null && !purpose && messages.every(({ role }) => role !== 'assistant');
  if (!opens(request) || first.after !== null) return false;
  return !request.tools === !first.tools ? wordsOf(request).startsWith(wordsOf(first)) : !first.tools;
}

export class Conversations {
  private readonly nodes = new Map<number, Node>();
  /** By the digest of their request, and their own identity. */
  private readonly known = new Map<string, Node>();

  /** `salt` sets our ids apart from any in a program's own examples. */
  constructor(
    entries: Entry[],
    private readonly salt: string,
  ) {
    for (const { turn, request, reply } of nodesIn(entries).values())
      if (request) this.add(turn, request, reply);
  }

  add(turn: number, request: Request, reply: Reply): Node {
    const node = { turn, request, reply, parent: this.nodes.get(request.after ?? -1) };
    this.nodes.set(turn, node);
    this.known.set(request.digest + identityOf(this.told(node)), node);
    return node;
  }

  replyTo(id: string): Node | undefined {
    return [...this.nodes.values()].find(({ request }) => request?.id === id);
  }

  /** Whether an endpoint that records one conversation can take it as the next turn, or in place of the last. */
  extendsRecord(request: Request): boolean {
    const last = [...this.nodes.values()].findLast((node) => !node.request?.aside);
    if (request.purpose) return false;
    if (request.after !== null) return [last?.turn, last?.parent?.turn].includes(request.after);
    return !last?.request || (!last.parent && supersedes(request, last.request));
  }

  /** A reply as the program gets it. An endpoint's own ids may repeat. */
  told({ turn, reply }: Node): Omit<Told, 'id' | 'model'> {
    const { reasoning_content, reasoning, tool_calls } = sampledSchema.parse(reply.message);
    const { thought, answer } = splitThought(textOf(reply.message));
    return {
      text: answer,
      reasoning: reasoning_content || reasoning || thought,
      calls: tool_calls.map(({ function: { name, arguments: given = '' } }, index) => ({
        id: `call_${this.salt}_${turn}_${index}`,
        name,
        arguments: typeof given === 'string' ? given : JSON.stringify(given),
      })),
      isCutOff: reply.cut_off === true,
      usage: { input: reply.usage?.prompt_tokens ?? 0, output: reply.usage?.completion_tokens ?? 0 },
    };
  }

  /** Throws an InputError for what the policy cannot be given. */
  place(id: string, asked: Asked, headers: Record<string, string>): Request {
    let parent = asked.previous === undefined ? undefined : this.replyTo(asked.previous);
    if (asked.previous !== undefined && !parent)
      throw new InputError('previous_response_id names no response of this trial.');
    const named = parent && this.told(parent);
    const said: Said[] = named
      ? [{ ...named, role: 'assistant', content: named.text }, ...asked.said]
      : asked.said;
    const [lines, tools] = [tidy(said), asked.tools.map(toolOf)];
    const last = lines.findLastIndex(({ role }) => role === 'assistant');
    const hash = createHash('sha256').update(parent?.request?.digest ?? JSON.stringify(tools));
    if (named && last > 0)
      throw new InputError('After previous_response_id, the input may hold no reply of the model.');
    for (const [index, line] of lines.entries()) {
      if (index === last) parent ??= this.known.get(hash.copy().digest('hex') + identityOf(line));
      const words = line.role === 'assistant' ? identityOf(line) : line.text.trim();
      hash.update(`${line.role} ${line.answers ?? ''} ${words.length} `).update(words);
    }
    const common = { id, digest: hash.digest('hex'), purpose: purposeIn(headers) };
    const sent = lines[last];
    if (!parent || !sent)
      return { ...common, after: null, messages: lines.map(messageOf), ...(tools.length > 0 && { tools }) };

    const told = this.told(parent);
    const ownIds = sampledSchema.parse(parent.reply.message).tool_calls.map((call) => call.id);
    const ownId = (ours: string | undefined): string | undefined =>
      ownIds[told.calls.findIndex((call) => call.id === ours)] ?? ours;
    return {
      ...common,
      after: parent.turn,
      messages: lines.slice(last + 1).map((line) => messageOf({ ...line, answers: ownId(line.answers) })),
      ...(verbatim(sent) !== verbatim(told) && { rewritten: true }),
    };
  }

  /** What the policy is asked. */
  conversationOf(request: Request): Pick<PolicyRequest, 'messages' | 'replies' | 'tools'> {
    const path = pathTo(this.nodes.get(request.after ?? -1));
    return {
      messages: [...messagesAlong(path), ...request.messages],
      replies: path.map(({ reply }) => reply),
      tools: (path[0]?.request ?? request).tools,
    };
  }
}
