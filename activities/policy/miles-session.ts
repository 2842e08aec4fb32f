import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { clip, codeOf, TrialError } from '../../core/errors';
import { jsonOrNull } from '../../core/parse';
import { messageSchema, type Message } from '../../core/trajectory';
import { ChatPolicy } from './chat';
import { readCompletion } from './completion';
import type { Exchange } from './endpoint';
import { call, type HttpReply } from './http';
import type { PolicyAnswer, PolicyRequest } from './policy';

const CLOSING_MS = 2000;
const PROBE_MS = 30_000;
/** A tree answers 500 at 1,024 replies, which would let a policy void its trial. The rest is for aborted ones. */
const MAX_TREE_TURNS = 1000;

const sessionSchema = z.object({
  records: z.array(
    z.object({ request: z.object({ messages: z.array(messageSchema) }), response: z.unknown() }),
  ),
  metadata: z.object({ tree: z.object({}).optional() }).optional(),
});
type Session = z.output<typeof sessionSchema>;
const openedSchema = z.object({ session_id: z.string() });
/** The session server's own errors are `{"error": "text"}`. An engine's, which it passes on unrecorded, are objects. */
const engineErrorSchema = z.union([
  z.object({ error: z.object({}) }),
  z.object({ object: z.literal('error') }),
]);

const compared = ({ content, reasoning_content, tool_calls }: Message): unknown[] => [
  content,
  reasoning_content,
  tool_calls,
];

/** A program may ask for one turn again in other words. They come after the last reply. */
const newsIn = (messages: Message[]): unknown[] =>
  messages.slice(messages.findLastIndex(({ role }) => role === 'assistant') + 1).map(compared);

/** Makes each call in a session of its own, which nobody trains on. The trial's would record it in place of a real turn. */
class ScratchPolicy extends ChatPolicy {
  /** Without a session, it gives the answer to the request for one. */
  async inNewSession(body: object, signal: AbortSignal): Promise<HttpReply & { wasOpened: boolean }> {
    const sessions = this.options.spec.base_url.replace(/\/[^/]+\/v1\/*$/, '');
    const answer = await super.post({}, signal, sessions);
    const opened = openedSchema.safeParse(jsonOrNull(answer.text));
    if (!opened.success) return { ...answer, wasOpened: false };
    const session = `${sessions}/${encodeURIComponent(opened.data.session_id)}`;
    try {
      return { ...(await super.post(body, signal, `${session}/v1/chat/completions`)), wasOpened: true };
    } finally {
      // Not under `signal`: a program that exits aborts its calls, and their sessions would stay.
      await call(session, this.options.key, undefined, AbortSignal.timeout(CLOSING_MS), {}, 'DELETE').catch(
        () => undefined,
      );
    }
  }

  protected override post(body: object, signal: AbortSignal): Promise<HttpReply> {
    return this.inNewSession(body, signal);
  }
}

/**
 * miles's session server records every reply for training. When two requests for one turn overlap there, it records
 * the first to finish and answers both. So after a request whose outcome is unknown, its record decides what the turn was.
 *
 * Its v2 keeps a tree, which takes any number of conversations and every answer. Its record shows only the latest path.
 */
export class MilesSessionPolicy extends ChatPolicy {
  private readonly scratch = new ScratchPolicy(this.options);
  private readonly sessionUrl = this.options.spec.base_url.replace(/\/v1\/*$/, '');
  /** The latest turn with a request that may have arrived unanswered. */
  private doubtedTurn = -Infinity;
  /** The requests themselves. Another for the same turn wants a reply of its own. */
  private readonly doubted = new WeakSet<PolicyRequest>();
  private isTree: boolean | undefined;

  /** Until the server says which it is, the answer is the one that is safe with both. */
  async recordsOneConversation(signal: AbortSignal): Promise<boolean> {
    if (this.isTree === undefined)
      await this.read(AbortSignal.any([signal, AbortSignal.timeout(PROBE_MS)])).catch(() =>
        signal.throwIfAborted(),
      );
    return !this.isTree;
  }

  override async reply(request: PolicyRequest): Promise<PolicyAnswer> {
    if (request.aside) return this.scratch.reply(request);
    // miles drops the turns after a reply that was cut off, so their work would be rewarded and never trained.
    if (request.replies.at(-1)?.finish_reason === 'length') return { stop: 'response_length' };
    if (this.isTree && request.turn >= MAX_TREE_TURNS) return { stop: 'max_turns' };
    if (request.mayHaveBeenSent) this.doubt(request);
    return super.reply(request);
  }

  protected override async exchange(request: PolicyRequest, signal: AbortSignal): Promise<Exchange> {
    if (this.doubted.has(request)) {
      const earlier = await this.recorded(request, signal);
      if (earlier) return earlier;
    }
    const outcome = await super.exchange(request, signal).catch((error: unknown) => {
      if (!(error instanceof TrialError) && codeOf(error) !== 'ECONNREFUSED') this.doubt(request);
      throw error;
    });
    if ('transient' in outcome && outcome.outcomeUnknown) this.doubt(request);
    // A request that arrives late can still replace the latest reply, so the next turn is checked too.
    if (!('reply' in outcome) || request.replies.length > this.doubtedTurn + 1) return outcome;
    const recorded = await this.recorded(request, signal);
    return recorded ?? (this.isTree ? outcome : { transient: 'a reply that the session did not record' });
  }

  protected override control(body: object, signal: AbortSignal): Promise<HttpReply | undefined> {
    return this.scratch.inNewSession(body, signal).then((answer) => (answer.wasOpened ? answer : undefined));
  }

  protected override failure(answer: HttpReply): Exchange {
    const isEngineError = engineErrorSchema.safeParse(jsonOrNull(answer.text)).success;
    if (answer.status === 500 && !isEngineError)
      throw this.refusal(answer, 'its tokens no longer match the conversation');
    if (answer.status === 404) throw this.refusal(answer, 'the session is gone');
    return super.failure(answer);
  }

  private doubt(request: PolicyRequest): void {
    this.doubted.add(request);
    this.doubtedTurn = request.replies.length;
  }

  private async read(signal: AbortSignal): Promise<{ answer: HttpReply; session: Session | undefined }> {
    const answer = await call(this.sessionUrl, this.options.key, undefined, signal);
    const session = answer.status === 200 ? sessionSchema.safeParse(jsonOrNull(answer.text)).data : undefined;
    if (session) this.isTree = session.metadata?.tree !== undefined;
    return { answer, session };
  }

  /** The reply that the session holds for this turn, if it has a whole one. Throws if its earlier turns are not ours. */
  private async recorded(request: PolicyRequest, signal: AbortSignal): Promise<Exchange | undefined> {
    const { answer, session } = await this.read(signal);
    if (answer.status > 500) return { transient: `HTTP ${answer.status} for the session's record` };
    if (!session)
      throw this.refusal(answer, "a request's outcome is unknown, and the session's record cannot be read");

    const theirs = session.records.map(({ response }) => {
      const read = readCompletion(response, this.roomFor(request));
      return read && 'reply' in read ? read.reply : undefined;
    });
    const ours = request.replies.map(({ message }) => message);
    const agree = ours.every((message, turn) =>
      isDeepStrictEqual(compared(message), compared(theirs[turn]?.message ?? { role: '' })),
    );
    if (!agree || theirs.length > ours.length + 1) {
      if (this.isTree) return undefined;
      throw new TrialError(
        'policy_server',
        "The miles session's record differs from the replies that were acted on, so this trial must not be trained on.",
      );
    }
    const [reply, asked] = [theirs[ours.length], session.records[ours.length]?.request.messages ?? []];
    return reply && isDeepStrictEqual(newsIn(asked), newsIn(request.messages)) ? { reply } : undefined;
  }

  private refusal({ status, text }: HttpReply, why: string): TrialError {
    return new TrialError(
      'policy_server',
      `The miles session at ${this.options.spec.base_url} cannot go on: ${why} (HTTP ${status}: ${clip(text.trim(), 300)}).`,
    );
  }
}
