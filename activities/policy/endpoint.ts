import { setTimeout as sleep } from 'node:timers/promises';
import { clip, messageOf, TrialError } from '../../core/errors';
import { jsonOrNull } from '../../core/parse';
import type { PolicySpec } from '../../core/request';
import type { Reply } from '../../core/trajectory';
import { WorkClock } from '../../system/work-clock';
import { answers, call, withoutTrailingSlash, type HttpReply } from './http';
import type { Policy, PolicyAnswer, PolicyRequest, Refused } from './policy';

const TRANSIENT_STATUSES = [408, 425, 429];
const FIRST_BACKOFF_MS = 250;
const MAX_BACKOFF_MS = 8000;
/** An abort after this long interrupted real work, so the endpoint is up. */
const REAL_WORK_MS = 1000;

export interface Transient {
  transient: string;
  retryAfterMs?: number;
  /** The endpoint may have completed the request all the same. */
  outcomeUnknown?: boolean;
  /** The engine gave up on the generation, such as for a weight update. */
  aborted?: boolean;
  /** Part of the reply was kept. The next try goes on from it, and the time counts as the agent's. */
  progressed?: boolean;
  silent?: boolean;
}

export type Exchange = { reply: Reply } | Refused | Transient;

export interface EndpointOptions {
  spec: PolicySpec;
  key: string | undefined;
  trialId: string;
  onRetry(attempt: number, cause: string): void;
}

/** Engines refuse a minimum length above the maximum, which would fail just the trials that near their budget. */
export function withFeasibleMinimum(
  sampling: PolicySpec['sampling'],
  maxTokens: number,
  alreadySampled = 0,
): PolicySpec['sampling'] {
  const feasible = { ...sampling };
  for (const key of ['min_tokens', 'min_new_tokens']) {
    const minimum = sampling[key];
    if (typeof minimum === 'number')
      feasible[key] = Math.min(Math.max(minimum - alreadySampled, 0), maxTokens);
  }
  return feasible;
}

/** What every policy behind HTTP has in common: time limits and retries. */
export abstract class EndpointPolicy implements Policy {
  protected abstract readonly url: string;

  constructor(protected readonly options: EndpointOptions) {}

  /** One try. An error that it throws is transient, unless it is a TrialError. */
  protected abstract exchange(request: PolicyRequest, signal: AbortSignal): Promise<Exchange>;

  async reply(request: PolicyRequest): Promise<PolicyAnswer> {
    let failures = 0;
    let waitedMs = 0;
    let spentMs = 0;
    for (let attempt = 1; ; attempt++) {
      const { outcome, elapsedMs } = await this.attempt(request, await request.beforeCall(spentMs));
      request.afterCall?.();
      if (outcome === 'time_up') {
        const { spec, key } = this.options;
        const url = `${withoutTrailingSlash(spec.base_url)}/models`;
        return { silentMs: elapsedMs, endpointAnswers: () => answers(url, key, request.signal) };
      }
      if ('reply' in outcome) return { ...outcome, elapsedMs: spentMs + elapsedMs };
      if ('refused' in outcome) return outcome;

      if (outcome.progressed || (outcome.aborted && elapsedMs > REAL_WORK_MS)) failures = waitedMs = 0;
      if (outcome.progressed) {
        spentMs += elapsedMs;
        continue;
      }
      if (outcome.silent && failures > 0) waitedMs += elapsedMs;
      const patienceMs = 1000 * this.options.spec.retry_sec - waitedMs;
      if (patienceMs <= 0)
        throw new TrialError(
          'policy_server',
          `${this.url} failed ${attempt} times, the last with ${outcome.transient}. Check that the endpoint is up.`,
        );
      this.options.onRetry(attempt + 1, `turn ${request.turn}: ${clip(outcome.transient, 200)}`);
      const backoffMs =
        Math.min(FIRST_BACKOFF_MS * 2 ** failures++, MAX_BACKOFF_MS) * (0.5 + Math.random() / 2);
      const delayMs = Math.min(Math.max(backoffMs, outcome.retryAfterMs ?? 0), patienceMs);
      await sleep(delayMs, undefined, { signal: request.signal });
      waitedMs += delayMs;
    }
  }

  /** The headers keep a trial's requests on one prefix cache, behind SGLang's router or SkyRL's. */
  protected post(body: object, signal: AbortSignal, url = this.url): Promise<HttpReply> {
    const { key, trialId } = this.options;
    return call(url, key, body, signal, { 'x-smg-routing-key': trialId, 'x-session-id': trialId });
  }

  /** What an error means, when nothing in the request's content explains it. */
  protected failure({ status, text, retryAfterMs }: HttpReply): Exchange {
    const { key } = this.options;
    const said = `HTTP ${status}: ${clip((key ? text.replaceAll(key, '[key]') : text).trim(), 500)}`;
    // A proxy that gives up answers for the endpoint, and not in JSON.
    const outcomeUnknown = status < 300 || status === 504 || (status === 502 && jsonOrNull(text) === null);
    if (status < 300 || status >= 500 || TRANSIENT_STATUSES.includes(status))
      return { transient: said, retryAfterMs, outcomeUnknown };
    const remedy =
      status === 401 || status === 403
        ? 'Check the API key.'
        : 'Check the base URL, the model name and the sampling settings.';
    return { refused: undefined, said: `${this.url} answered ${said}. ${remedy}` };
  }

  private async attempt(
    request: PolicyRequest,
    agentMs: number,
  ): Promise<{ outcome: Exchange | 'time_up'; elapsedMs: number }> {
    const { request_timeout_sec } = this.options.spec;
    const clock = new WorkClock();
    const expiry = clock.signalAfter(Math.min(agentMs, 1000 * request_timeout_sec));
    const outcome = await this.exchange(request, AbortSignal.any([request.signal, expiry]))
      .catch((error: unknown): Exchange | 'time_up' => {
        request.signal.throwIfAborted();
        if (error instanceof TrialError) throw error;
        if (!expiry.aborted) return { transient: messageOf(error), silent: true };
        return agentMs <= 1000 * request_timeout_sec
          ? 'time_up'
          : { transient: `no reply in ${request_timeout_sec} s`, silent: true };
      })
      .finally(() => clock.stop());
    return { outcome, elapsedMs: clock.elapsedMs };
  }
}
