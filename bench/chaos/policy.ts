import { setTimeout as sleep } from 'node:timers/promises';
import type { Message } from '../../core/trajectory';
import { stall, startPolicy, toolCall, type Answer, type PolicyCall } from '../../test/support/policy';
import type { Fault } from './plan';
import { commandFor, HOLDER } from './task';

/** More would turn a backlog of faults into an endpoint that is down, which rightly fails a trial. */
export const MAX_FAULTS_PER_TURN = 2;

export interface Call {
  at: number;
  worker: string;
  turn: number;
  messages: Message[];
  /** Numbers the reply, if a usable one went out to a caller that was still connected. No two are alike. */
  sample?: number;
}

/** The scripted endpoint and its request log. */
export class Policy {
  private readonly calls = new Map<string, Call[]>();
  private readonly armed: { fault: Fault; landed: () => void }[] = [];
  private samples = 0;
  private server!: Awaited<ReturnType<typeof startPolicy>>;

  static async start(): Promise<Policy> {
    const policy = new Policy();
    policy.server = await startPolicy((call) => policy.answer(call));
    return policy;
  }

  get url(): string {
    return this.server.url;
  }

  callsOf(trial: string): Call[] {
    return this.calls.get(trial) ?? [];
  }

  /** Resolves once a call has met the fault. */
  inject(fault: Fault): Promise<void> {
    return new Promise((landed) => this.armed.push({ fault, landed }));
  }

  close(): void {
    this.server.close();
  }

  private async answer(request: PolicyCall): Promise<Answer> {
    const { turn, headers, body } = request;
    const worker = String(headers.authorization).replace('Bearer ', '');
    const call: Call = { at: Date.now(), worker, turn, messages: body.messages };
    const earlier = this.callsOf(body.model);
    this.calls.set(body.model, [...earlier, call]);
    if (body.model.startsWith(HOLDER)) return stall();

    const tries = earlier.filter((other) => other.turn === turn).length;
    const armed = tries < MAX_FAULTS_PER_TURN ? this.armed.shift() : undefined;
    armed?.landed();
    const sample = this.samples++;
    const command = commandFor(turn, sample);
    switch (armed?.fault.kind) {
      case 'policy-500':
        return { status: 500 };
      case 'policy-429':
        return { status: 429 };
      case 'policy-garbage':
        return { status: 200, body: '{"choices": [{"mess' };
      case 'policy-abort':
        return { message: toolCall('bash', JSON.stringify({ command })), finish_reason: 'abort' };
      case 'policy-hang':
        return stall();
      default:
        await sleep(armed ? 300 + 1700 * armed.fault.roll : 50);
    }
    if (!request.dropped) call.sample = sample;
    return command;
  }
}
