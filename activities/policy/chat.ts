import { z } from 'zod';
import { clip } from '../../core/errors';
import { jsonOrNull } from '../../core/parse';
import type { Message } from '../../core/trajectory';
import { readCompletion, type Room } from './completion';
import { EndpointPolicy, withFeasibleMinimum, type Exchange } from './endpoint';
import { errorIn, withoutTrailingSlash, type HttpReply } from './http';
import { namesMalformedCall, refusesMalformedCall } from './malformed';
import { overflowIn } from './overflow';
import type { PolicyRequest } from './policy';

/** OpenAI's newer models want `max_completion_tokens`, which older servers silently ignore. */
const unsupportedMaxTokens = z.object({
  error: z.object({ param: z.literal('max_tokens'), code: z.literal('unsupported_parameter') }),
});

const replyIn = ({ text }: HttpReply, room: Room): Exchange =>
  readCompletion(jsonOrNull(text), room) ?? {
    transient: `an answer that is not a chat completion: ${clip(text, 300)}`,
    outcomeUnknown: true,
  };

/** An OpenAI-compatible chat endpoint. */
export class ChatPolicy extends EndpointPolicy {
  protected readonly url = `${withoutTrailingSlash(this.options.spec.base_url)}/chat/completions`;
  private refusesMaxTokens = false;
  private readonly limitField =
    'max_completion_tokens' in this.options.spec.sampling ? 'max_completion_tokens' : 'max_tokens';

  protected async exchange(request: PolicyRequest, signal: AbortSignal): Promise<Exchange> {
    const { spec } = this.options;
    const { messages, tools } = request;
    const room = this.roomFor(request);
    const bodyOf = (conversation: Message[], limit: number | undefined): object => ({
      ...withFeasibleMinimum(spec.sampling, limit ?? room.maxTokens),
      ...(this.refusesMaxTokens && { max_tokens: undefined }),
      [this.refusesMaxTokens ? 'max_completion_tokens' : this.limitField]: limit,
      model: spec.model,
      messages: conversation,
      tools,
    });
    const takes = async (conversation: Message[]): Promise<boolean> => {
      const answer = await this.control(bodyOf(conversation, 1), signal);
      return answer !== undefined && !errorIn(answer);
    };

    const send = async (limit: number | undefined): Promise<Exchange> => {
      const answer = await this.post(bodyOf(messages, limit), signal);
      const error = errorIn(answer);
      if (!error) return replyIn(answer, room);
      if (!this.refusesMaxTokens && unsupportedMaxTokens.safeParse(jsonOrNull(error.text)).success) {
        this.refusesMaxTokens = true;
        return send(limit);
      }
      const overflow = await overflowIn(error, messages, async (defused) =>
        errorIn((await this.control(bodyOf(defused, limit), signal)) ?? answer),
      );
      // Engines also refuse a prompt that fits, when the limit would not. What is left of the context is then the tighter limit.
      if (overflow !== undefined) return limit === undefined ? { refused: 'too_long' } : send(undefined);
      if (namesMalformedCall(error, messages, tools)) return { refused: 'malformed_call' };
      // Controls would only prolong a rate limit.
      if (error.status !== 429 && (await refusesMalformedCall(messages, tools, takes)))
        return { refused: 'malformed_call' };
      return this.failure(error);
    };
    return send(room.maxTokens === Infinity ? undefined : room.maxTokens);
  }

  protected roomFor({ maxTokens }: PolicyRequest): Room {
    const { sampling, context_length = Infinity } = this.options.spec;
    const asked = sampling[this.limitField];
    return {
      maxTokens: Math.min(maxTokens, typeof asked === 'number' ? asked : Infinity),
      contextLength: context_length,
    };
  }

  /** Sends a request that is no turn of the trial, to learn why another was refused. Undefined if none can be sent. */
  protected control(body: object, signal: AbortSignal): Promise<HttpReply | undefined> {
    return this.post(body, signal);
  }
}
