import { setTimeout as sleep } from 'node:timers/promises';
import { isFinal, type Trial, type TrialResult } from '../../core/result';
import { messagesOf, trajectorySchema, type Entry, type Message } from '../../core/trajectory';
import type { Deployment } from './deployment';

const RETRY_MS = 100;
const WAIT_SEC = 20;

/** A trainer's view of the gateway. It repeats a request while the gateway or Temporal is away, until `signal` aborts. */
export class Api {
  constructor(
    private readonly deployment: Deployment,
    private readonly signal: AbortSignal,
  ) {}

  submit(id: string, request: object): Promise<Trial> {
    return this.send('PUT', id, request);
  }

  get(id: string): Promise<Trial> {
    return this.send('GET', id);
  }

  cancel(id: string): Promise<Trial> {
    return this.send('DELETE', id);
  }

  async result(id: string): Promise<TrialResult> {
    for (;;) {
      const trial = await this.send<Trial>('GET', `${id}?wait=${WAIT_SEC}`);
      if (isFinal(trial)) return trial;
    }
  }

  async messages(id: string): Promise<Message[]> {
    return messagesOf(await this.entries(id));
  }

  async entries(id: string): Promise<Entry[]> {
    return trajectorySchema.parse(await this.send('GET', `${id}/trajectory`)).entries;
  }

  private async send<T>(method: string, path: string, body?: object): Promise<T> {
    for (; ; await sleep(RETRY_MS, undefined, { signal: this.signal })) {
      const reply = await fetch(`${this.deployment.gateway.ready.url}/v1/trials/${path}`, {
        method,
        ...(body && { body: JSON.stringify(body), headers: { 'content-type': 'application/json' } }),
        signal: this.signal,
      })
        .then(async (response) => ({ status: response.status, text: await response.text() }))
        .catch(() => undefined);
      if (!reply || reply.status === 503) continue;
      if (reply.status >= 300) throw new Error(`${method} ${path} answered ${reply.status}: ${reply.text}`);
      return JSON.parse(reply.text) as T;
    }
  }
}
