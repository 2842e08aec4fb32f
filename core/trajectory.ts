import { z } from 'zod';
import { forkedFromSchema, progressSchema, retrySchema, stopReasonSchema } from './result';

/** A chat message. Unknown keys are kept, because a reply must go back to the endpoint exactly as it came. */
export const messageSchema = z.looseObject({ role: z.string(), content: z.unknown().optional() });

/** An external agent's command, by its number and a digest of the request. */
const order = z.object({ n: z.int(), digest: z.string() });

const commandRun = z.object({
  command: z.string(),
  order: order.optional(),
  output: z.string(),
  /** Set if it was asked for apart from the output. */
  stderr: z.string().optional(),
  returncode: z.int(),
  timed_out: z.boolean(),
  out_of_memory: z.boolean(),
});

/** What a token-in, token-out policy adds to the sequence in one turn. */
const turnTokens = z.object({
  /** Ours, before the reply: the prompt in turn 0, and after that the observations. */
  given: z.array(z.int()),
  /** The reply. An engine's abort splits it, and the weights may differ from one piece to the next. */
  pieces: z.array(
    z.object({
      ids: z.array(z.int()),
      logprobs: z.array(z.number().nullable()),
      weight_version: z.string().nullable(),
    }),
  ),
  /** Files on the host with the new rows of routed experts. */
  routing: z.array(z.object({ file: z.string(), rows: z.int() })),
});

/** A tool call that is not a plain command. */
const toolRun = z.object({
  name: z.string(),
  arguments: z.string(),
  output: z.string(),
  reward: z.number().nullable(),
});

/** A program's call of the model. */
const request = z.object({
  id: z.string(),
  /** The turn whose reply it goes on from. Null if it opens a conversation. */
  after: z.int().nullable(),
  /** Those after that reply. */
  messages: z.array(messageSchema),
  /** Given where a conversation opens. */
  tools: z.array(z.looseObject({})).optional(),
  /** Of the whole conversation, to know it again. */
  digest: z.string(),
  /** The program had changed that reply. The policy saw it as it was sampled. */
  rewritten: z.boolean().optional(),
  /** What the program says that the call is for. */
  purpose: z.enum(['subagent', 'summary']).optional(),
  /** It was kept from an endpoint's record, which holds one conversation. */
  aside: z.boolean().optional(),
});

/** How a program ended. */
const exit = z.object({
  release: z.string().optional(),
  /** Null if trialflow stopped it. */
  returncode: z.int().nullable(),
  /** Its standard output and error. */
  log: z.string(),
});

export const replySchema = z.object({
  /** The id of a program's request. */
  to: z.string().optional(),
  tokens: turnTokens.optional(),
  message: messageSchema,
  finish_reason: z.string().nullable(),
  /** A limit ended it, so its last action is not run. Journals of releases that did run it lack this, and replay as written. */
  cut_off: z.boolean().optional(),
  usage: z.object({ prompt_tokens: z.int(), completion_tokens: z.int() }).nullable(),
});

const snapshot = z.union([
  z.object({
    tree: z.string(),
    changed: z.array(z.string()),
    /** The room that the first one takes in the sandbox. */
    bytes: z.number().optional(),
    /** Credit begins here, before this entry's turn. The edits so far are another trial's. */
    anew: z.boolean().optional(),
    /** It is the workspace after a later task step's set-up. */
    opens: z.boolean().optional(),
  }),
  z.object({ unavailable: z.string() }),
]);

const end = z.object({
  stop_reason: stopReasonSchema,
  /** Set with `sandbox_broken`. A sandbox that is still `usable` gets verified. */
  broken: z.object({ detail: z.string(), usable: z.boolean() }).optional(),
  /** The trial's deadline stopped the agent before its own limit did. */
  cut_short: z.boolean().optional(),
  /** Why this ending is the policy's own, where that was in question. */
  evidence: z.string().optional(),
  login_shell: z.boolean().optional(),
  /** Why an external agent counts as left by its owner. The trial is then aborted. */
  abandoned: z.string().optional(),
});

const entry = <T extends string, S extends z.ZodType>(type: T, data: S) =>
  z.object({
    type: z.literal(type),
    turn: z.int(),
    /** Time charged to the agent. */
    elapsed_ms: z.number(),
    data,
  });

/** One thing that happened in a trial. The journal holds these as they happen, and the store at the end. */
export const entrySchema = z.discriminatedUnion('type', [
  entry('messages', z.array(messageSchema)),
  entry('request', request),
  entry('reply', replySchema),
  entry('exit', exit),
  // It is about to run. Only a journal holds these.
  entry('order', order.extend({ command: z.string() })),
  entry('command', commandRun),
  entry('tool', toolRun),
  entry('snapshot', snapshot),
  entry('end', end),
]);

const ENTRY_TYPES: unknown[] = entrySchema.options.map(({ shape }) => shape.type.value);
const isOfKnownType = (item: { type?: unknown } | null): boolean => ENTRY_TYPES.includes(item?.type);

/** A later release's kinds of entry are passed over. */
export const trajectorySchema = z.object({
  version: z.literal(1),
  agent: z.object({ name: z.string(), model: z.string().optional() }).optional(),
  tools: z.array(z.looseObject({})).optional().describe('What a built-in agent offered the policy.'),
  fork_of: forkedFromSchema.optional().describe('The entries before its turn are inherited.'),
  progress: progressSchema.optional().describe('While the trial runs, with the whole of its command.'),
  entries: z.preprocess(
    (all) => (Array.isArray(all) ? all.filter(isOfKnownType) : all),
    z.array(entrySchema),
  ),
  retries: z.array(retrySchema),
});

export type Message = z.output<typeof messageSchema>;
export type CommandRun = z.output<typeof commandRun>;
export type TurnTokens = z.output<typeof turnTokens>;
export type Reply = z.output<typeof replySchema>;
export type Entry = z.output<typeof entrySchema>;
export type EntryOf<T extends Entry['type']> = Extract<Entry, { type: T }>;
export type EntryData = { [E in Entry as E['type']]: E['data'] };
export type Trajectory = z.output<typeof trajectorySchema>;

export function entriesOf<T extends Entry['type']>(entries: Entry[], type: T): EntryOf<T>[] {
  return entries.filter((item): item is EntryOf<T> => item.type === type);
}

/** The turn that follows a task step which has ended with these entries. */
export const turnAfter = (entries: Entry[]): number =>
  (entries.findLast(({ type }) => type === 'reply' || type === 'command')?.turn ?? -1) + 1;

/** The files with the replies' rows of routed experts. */
export const routingFilesIn = (entries: Entry[]): string[] =>
  entriesOf(entries, 'reply').flatMap(({ data }) => data.tokens?.routing.map(({ file }) => file) ?? []);

const partsSchema = z.array(z.object({ text: z.string().catch('') }));

export function textOf({ content }: Message): string {
  if (typeof content === 'string') return content;
  const parts = partsSchema.safeParse(content);
  return parts.success ? parts.data.map((part) => part.text).join('') : '';
}

export function reasoningOf(message: Message): string | undefined {
  return [message.reasoning_content, message.reasoning].find((value) => typeof value === 'string');
}

/** The conversation, as the policy saw it. Where a program had several, their turns come in the order of the replies. */
export function messagesOf(entries: Entry[]): Message[] {
  const asked = new Map(entriesOf(entries, 'request').map(({ data }) => [data.id, data.messages]));
  return entries.flatMap((item) => {
    if (item.type === 'reply') return [...(asked.get(item.data.to ?? '') ?? []), item.data.message];
    return item.type === 'messages' ? item.data : [];
  });
}
