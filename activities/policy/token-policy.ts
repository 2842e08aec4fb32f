import { randomUUID } from 'node:crypto';
import { digestOf } from '../../core/digest';
import { clip, messageOf, TrialError } from '../../core/errors';
import { jsonOrNull } from '../../core/parse';
import type { TrialSpec } from '../../core/request';
import type { Message, Reply, TurnTokens } from '../../core/trajectory';
import { EndpointPolicy, withFeasibleMinimum, type EndpointOptions, type Exchange } from './endpoint';
import type { Engine, Generation, GenerationRequest } from './engines/engine';
import { errorIn, withoutTrailingSlash } from './http';
import { overflowIn } from './overflow';
import type { PolicyAnswer, PolicyRequest } from './policy';
import { ServedModel } from './served-model';
import type { ChatTokenizer } from './tokens/chat-tokenizer';
import { newRows } from './tokens/routing';
import { parseReply } from './tokens/tool-calls';

/** Engines default to a few dozen tokens, so a limit is always sent. */
const DEFAULT_REPLY_TOKENS = 32_768;
const [MOST_CHARACTERS_PER_TOKEN, LONG_CONTEXT] = [16, 2 ** 18];
const STATED_CONTEXT = /(?:context length|model length|max_model_len)\D{0,20}(\d+)/i;

const PROBE = { role: 'user', content: 'def probe():\n\treturn 12345  # naïve 中文' };

export interface TokenPolicyParts {
  engine: Engine;
  tokenizer: ChatTokenizer;
  limits: TrialSpec['limits'];
  /** Keeps rows of routed experts on disk, and returns the file's name. */
  saveRouting(rows: Int16Array): Promise<string>;
}

const sampledIn = ({ pieces }: TurnTokens): number[] => pieces.flatMap((piece) => piece.ids);

/** A generation, split where the weights changed. */
function piecesOf({ ids, logprobs, versions }: Generation): TurnTokens['pieces'] {
  const starts = [0, ...versions.slice(1).map(({ start }) => start)];
  return starts
    .map((start, index) => ({
      ids: ids.slice(start, starts[index + 1]),
      logprobs: logprobs.slice(start, starts[index + 1]),
      weight_version: versions[index]?.version ?? null,
    }))
    .filter((piece) => piece.ids.length > 0);
}

/** Sends token ids and gets token ids back. Each prompt is the one before, the ids that were sampled, and the template's own tokens for what followed. */
export class TokenPolicy extends EndpointPolicy {
  protected readonly url: string;
  private readonly served: ServedModel;
  /** Of each call under way: the earlier turns, then the one that is being sampled. An abort leaves that one with part of its tokens. */
  private readonly calls = new WeakMap<PolicyRequest, TurnTokens[]>();

  constructor(
    options: EndpointOptions,
    private readonly parts: TokenPolicyParts,
  ) {
    super(options);
    const root = withoutTrailingSlash(options.spec.base_url).replace(/\/v1$/, '');
    this.url = root + parts.engine.path;
    this.served = new ServedModel(root, parts.engine, options);
  }

  override reply(request: PolicyRequest): Promise<PolicyAnswer> {
    const { messages, replies, tools } = request;
    const { tokenizer } = this.parts;
    const last = replies.at(-1);
    const observations = messages.slice(
      messages.findLastIndex((message) => message.role === 'assistant') + 1,
    );
    // Encoding blocks the worker, and a program may send far more than could ever fit.
    const length = JSON.stringify(last?.tokens ? observations : [messages, tools]).length;
    if (length > MOST_CHARACTERS_PER_TOKEN * (this.options.spec.context_length ?? LONG_CONTEXT))
      return Promise.resolve({ refused: 'too_long' });
    const given = last?.tokens
      ? tokenizer.extension(sampledIn(last.tokens), last.message, observations)
      : tokenizer.prompt(messages, tools);
    this.calls.set(request, [
      ...replies.flatMap((reply) => reply.tokens ?? []),
      { given, pieces: [], routing: [] },
    ]);
    if (tools && this.toolFormat === undefined)
      throw new TrialError(
        'task',
        'The chat template writes tool calls in no known way. Set policy.tool_format, or use agent.actions "text".',
      );
    return super.reply(request);
  }

  tokenizerDigest(): string {
    const { tokenizer } = this.parts;
    const { stopIds } = tokenizer;
    try {
      // A first prompt would not do: some templates write the date in it.
      return digestOf(tokenizer.extension(stopIds.slice(0, 1), { role: 'assistant', content: '' }, [PROBE]));
    } catch {
      return digestOf(stopIds);
    }
  }

  protected async exchange(request: PolicyRequest, signal: AbortSignal): Promise<Exchange> {
    const { spec } = this.options;
    const { engine, tokenizer } = this.parts;
    const turns = this.calls.get(request) ?? [];
    const turn = turns.at(-1);
    if (!turn) throw new Error('exchange() was called outside reply()');
    const { max_tokens, max_completion_tokens, max_new_tokens, n_predict, ...sampling } = spec.sampling;
    const perReply =
      [max_tokens, max_completion_tokens, max_new_tokens, n_predict].find(
        (limit) => typeof limit === 'number',
      ) ?? DEFAULT_REPLY_TOKENS;
    const ids = turns.flatMap((each) => [...each.given, ...sampledIn(each)]);
    const sampled = sampledIn(turn).length;
    await this.served.beforeCall(signal);
    const { contextLength, adapter } = this.served;
    // A reply that an abort interrupted has been sampled, and is a turn even if it cannot go on.
    const outOfRoom = (refused: 'too_long' | 'over_budget'): Exchange =>
      sampled > 0 ? { reply: this.finished(turn, ids.length - sampled, 'length', request) } : { refused };

    const { response_length = Infinity, max_seq_len = Infinity } = this.parts.limits;
    const budget = Math.min(
      perReply - sampled,
      response_length + (turns[0]?.given.length ?? 0) - ids.length,
      max_seq_len - ids.length,
    );
    const room = contextLength - ids.length - 1;
    if (budget <= 0 || room <= 0) return outOfRoom(budget <= 0 ? 'over_budget' : 'too_long');

    const heldRows = turns.flatMap((each) => each.routing).reduce((sum, { rows }) => sum + rows, 0);
    const maxTokens = Math.min(budget, room);
    const asked: GenerationRequest = {
      spec,
      sampling: withFeasibleMinimum(sampling, maxTokens, sampled),
      ids,
      maxTokens,
      stopIds: tokenizer.stopIds,
      requestId: randomUUID(),
      heldRows,
      adapter,
    };
    const answer = await this.post(engine.body(asked), signal);
    const refusal = errorIn(answer);
    if (refusal) {
      if (this.served.noteRefusal(adapter, refusal.text)) return this.exchange(request, signal);
      const words = await overflowIn(refusal, request.messages, async () => {
        // Only the number of tokens matters, so the last one, which is the template's, stands in for all.
        const blank = { ...asked, ids: ids.map(() => ids.at(-1) ?? 0), requestId: randomUUID() };
        return errorIn(await this.post(engine.body(blank), signal));
      });
      if (words === undefined) return this.failure(refusal);
      // With speculative decoding SGLang counts a few tokens of its own as input.
      const counted = Number(/(\d+) tokens from the input messages/.exec(words)?.[1] ?? ids.length);
      const stated = Number(STATED_CONTEXT.exec(words)?.[1]) - Math.max(counted - ids.length, 0);
      if (!(stated < contextLength)) return outOfRoom('too_long');
      // The prompt may fit where the prompt and our limit did not.
      this.served.noteLength(stated);
      return this.exchange(request, signal);
    }

    this.served.noteAccepted();
    let generation: Generation;
    try {
      generation = engine.read(jsonOrNull(answer.text), asked);
    } catch (error) {
      if (error instanceof TrialError) throw error;
      return {
        transient: `an answer that is not a generation (${clip(messageOf(error).replace(/\s+/g, ' '), 200)}): ${clip(answer.text, 200)}`,
      };
    }
    if (generation.ids.length === 0 && generation.finish !== 'abort')
      return generation.finish === 'length'
        ? outOfRoom('too_long')
        : { transient: 'a generation without tokens' };
    // Such tokens would earn a reward and could not be trained on.
    if (generation.ids.length > 0 && generation.logprobs.every((logprob) => logprob === null))
      return { transient: 'a generation without any logprob' };
    await this.keep(turn, generation, asked);
    // The engine may be stopped just after the token that ends the reply.
    const hasEnded = tokenizer.stopIds.includes(generation.ids.at(-1) ?? -1);
    if (generation.finish === 'abort' && !hasEnded)
      return { transient: 'an aborted generation', aborted: true, progressed: generation.ids.length > 0 };
    return {
      reply: this.finished(turn, ids.length - sampled, hasEnded ? 'stop' : generation.finish, request),
    };
  }

  private get toolFormat(): ChatTokenizer['toolFormat'] {
    return this.options.spec.tool_format ?? this.parts.tokenizer.toolFormat;
  }

  private async keep(
    turn: TurnTokens,
    generation: Generation,
    { spec, ids, heldRows }: GenerationRequest,
  ): Promise<void> {
    const shape = spec.routed_experts;
    if (shape && generation.ids.length > 0) {
      // An aborted or truncated generation may come without. The next request's offset then covers its rows.
      if (
        !generation.routing &&
        (generation.finish === 'stop' || (generation.finish === 'length' && heldRows === 0))
      )
        throw new TrialError(
          'policy_server',
          `${this.url} sent no routed experts. Start the engine with --enable-return-routed-experts, and call it directly: sglang-router and vllm-router drop this request from /generate. Or leave out policy.routed_experts.`,
        );
      if (generation.routing) {
        const wanted = ids.length + generation.ids.length - 1;
        turn.routing.push({
          file: await this.parts.saveRouting(newRows(generation.routing, shape, heldRows, wanted)),
          rows: wanted - heldRows,
        });
      }
    }
    turn.pieces.push(...piecesOf(generation));
  }

  /** The text is decoded only to find the actions in it. It is never encoded again. */
  private finished(
    turn: TurnTokens,
    promptLength: number,
    finish_reason: string,
    { tools, turn: number }: PolicyRequest,
  ): Reply {
    const sampled = sampledIn(turn);
    const text = this.parts.tokenizer.decode(sampled);
    const message: Message =
      tools && this.toolFormat
        ? parseReply(text, this.toolFormat, tools, number)
        : { role: 'assistant', content: text };
    return {
      message,
      finish_reason,
      ...(finish_reason === 'length' && { cut_off: true }),
      usage: { prompt_tokens: promptLength, completion_tokens: sampled.length },
      tokens: turn,
    };
  }
}
