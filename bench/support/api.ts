import { setTimeout as sleep } from 'node:timers/promises';
import type { Group, GroupResult } from '../../core/group';
import { isFinal, type Checkpoints, type Trial, type TrialResult } from '../../core/result';
import type { Tokens } from '../../core/tokens';
import { messagesOf, trajectorySchema, type Entry, type Message } from '../../core/trajectory';

const RETRY_MS = 100;
const WAIT_SEC = 20;
/** A gateway whose machine has died neither answers nor hangs up. */
const SILENCE_MS = 1000 * (WAIT_SEC + 20);

export interface Gateway {
  readonly gatewayUrl: string;
  readonly token?: string;
}

interface Answer {
  status: number;
  text: string;
}

/** A trainer's view of the gateway. It repeats a request while the gateway or Temporal is away, until `signal` aborts. */
export class Api {
  constructor(
    private readonly gateway: Gateway,
    private readonly signal: AbortSignal,
  ) {}

  submit(id: string, request: object): Promise<Trial> {
    return this.send('PUT', id, request);
  }

  submitGroup(id: string, request: object): Promise<Group> {
    return this.send('PUT', `../groups/${id}`, request);
  }

  async groupResult(id: string): Promise<GroupResult> {
    for (;;) {
      const group = await this.send<Group>('GET', `../groups/${id}?wait=${WAIT_SEC}`);
      if (group.status !== 'running') return group;
    }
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

  tokens(id: string): Promise<Tokens> {
    return this.send('GET', `${id}/tokens`);
  }

  checkpoints(id: string): Promise<Checkpoints> {
    return this.send('GET', `${id}/checkpoints`);
  }

  /** `path` is below /v1/trials/. Gives any answer but a 503. */
  async request(method: string, path: string, body?: object, headers = {}): Promise<Answer> {
    for (; ; await sleep(RETRY_MS, undefined, { signal: this.signal })) {
      const reply = await this.ask(method, path, body, headers).catch(() => undefined);
      if (reply && reply.status !== 503) return reply;
    }
  }

  private async send<T>(method: string, path: string, body?: object): Promise<T> {
    const { status, text } = await this.request(method, path, body);
    if (status >= 300) throw new Error(`${method} ${path} answered ${status}: ${text}`);
    return JSON.parse(text) as T;
  }

  private async ask(
    method: string,
    path: string,
    body: object | undefined,
    headers: object,
  ): Promise<Answer> {
    const { gatewayUrl, token } = this.gateway;
    const silence = new AbortController();
    const timer = setTimeout(() => silence.abort(), SILENCE_MS);
    try {
      const response = await fetch(`${gatewayUrl}/v1/trials/${path}`, {
        method,
        headers: {
          ...headers,
          ...(token && { authorization: `Bearer ${token}` }),
          ...(body && { 'content-type': 'application/json' }),
        },
        body: body && JSON.stringify(body),
        signal: AbortSignal.any([this.signal, silence.signal]),
      });
      return { status: response.status, text: await response.text() };
    } finally {
      clearTimeout(timer);
    }
  }
}
