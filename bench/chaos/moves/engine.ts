import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Message } from '../../../core/trajectory';
import {
  Refusal,
  startEngine,
  type EngineCall,
  type Sample,
} from '../../../test/activities/policy/mocks/engine';
import { sglang } from '../../../test/activities/policy/mocks/sglang';
import { writeTokenizer } from '../../../test/activities/policy/tokens/fixture';
import { stall } from '../../../test/support/policy';
import { roll, type Fault } from '../plan';
import { MAX_FAULTS_PER_TURN, type Call } from '../policy';
import { HOLDER } from '../task';
import type { Endpoint } from '../workload';
import { commandFor, termsOf, type Variant } from './task';

const SAMPLING_MS = 300;
const SHARE_RIGHT = 2 / 3;

export interface Draw extends Call {
  prompt: number[];
  /** Empty unless a usable reply was made. */
  sampled: number[];
  /** Whether it would give the right answer, at the turn for that. */
  isRight: boolean;
}

function messagesIn(prompt: string): Message[] {
  return [...prompt.matchAll(/<\|im_start\|>(assistant\n|user\n<tool_response>)(.*?)<\|im_end\|>/gs)].map(
    ([, opening, content = '']) => ({ role: opening === 'assistant\n' ? 'assistant' : 'tool', content }),
  );
}

/** A mock SGLang and its request log. No two draws have the same ids, and each has a weight version of its own. */
export class Engine implements Endpoint {
  readonly tokenizersDir = mkdtempSync(join(tmpdir(), 'trialflow-bench-'));
  private readonly tokenizer = writeTokenizer(join(this.tokenizersDir, 'chatml'), 'chatml');
  private readonly variants = new Map<string, Variant>();
  private readonly draws = new Map<string, Draw[]>();
  private readonly armed: { fault: Fault; landed: () => void }[] = [];
  private samples = 0;
  private server!: Awaited<ReturnType<typeof startEngine>>;

  static async start(): Promise<Engine> {
    const engine = new Engine();
    engine.server = await startEngine(sglang, (call) => engine.answer(call));
    return engine;
  }

  get url(): string {
    return this.server.spec.base_url;
  }

  /** From now on it plays this variant for the trial. */
  requestFor(id: string, variant: Variant): object {
    this.variants.set(id, variant);
    const { checkpoints, verify, credit } = termsOf(variant);
    return {
      task: 'ledger',
      policy: { ...this.server.spec, tokenizer: 'chatml' },
      checkpoints,
      verify,
      credit,
    };
  }

  callsOf(trial: string): Draw[] {
    return this.draws.get(trial) ?? [];
  }

  inject(fault: Fault): Promise<void> {
    return new Promise((landed) => this.armed.push({ fault, landed }));
  }

  close(): void {
    this.server.close();
    rmSync(this.tokenizersDir, { recursive: true });
  }

  private async answer({ headers, prompt }: EngineCall): Promise<Sample> {
    const [trial, sample] = [String(headers['x-session-id']), ++this.samples];
    const messages = messagesIn(this.tokenizer.decode(prompt));
    const turn = messages.filter(({ role }) => role === 'assistant').length;
    const worker = String(headers.authorization).replace('Bearer ', '');
    const isRight = trial.startsWith('undisturbed') || roll('answer', sample) < SHARE_RIGHT;
    const draw: Draw = { at: Date.now(), worker, turn, messages, prompt, sampled: [], isRight };
    const earlier = this.callsOf(trial);
    this.draws.set(trial, [...earlier, draw]);
    if (trial.startsWith(HOLDER)) return stall();

    const tries = earlier.filter((other) => other.turn === turn).length;
    const armed = tries < MAX_FAULTS_PER_TURN ? this.armed.shift() : undefined;
    armed?.landed();
    if (armed?.fault.kind === 'policy-500') throw new Refusal('scripted error', {}, 500);
    if (armed?.fault.kind === 'policy-abort') return { ids: [], aborted: true };
    await sleep(SAMPLING_MS + (armed ? 1700 * armed.fault.roll : 0));
    const command = commandFor(this.variants.get(trial) ?? 'plain', turn, sample, isRight);
    const call = JSON.stringify({ name: 'bash', arguments: { command } });
    // Byte by byte, which encoding the text again would not give.
    const thought = [...Buffer.from('the '.repeat(1 + (sample % 7)))];
    draw.sample = sample;
    draw.sampled = [...thought, ...this.tokenizer.encode(`<tool_call>\n${call}\n</tool_call><|im_end|>`)];
    return { ids: draw.sampled, version: sample };
  }
}
