import { randomUUID } from 'node:crypto';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { z } from 'zod';
import { InputError } from '../core/errors';
import { fileSchema, orderSchema, SandboxError, type Briefing, type Outcome } from '../core/orders';
import { parseInput } from '../core/parse';
import type { TrialResult } from '../core/result';
import { messageSchema, type Message } from '../core/trajectory';
import { hasEnded, type Doors, type Target } from './doors';
import { HostSilentError } from './errors';
import type { Trials } from './trials';
import { despiteOutage } from './waiting';

/** How long leaving waits for the cleanup. */
const CLEANUP_WAIT_MS = 60_000;

export type CommandOptions = Omit<z.input<typeof orderSchema>, 'command' | 'stdin' | 'stdin_base64'> & {
  stdin?: string | Uint8Array;
};
export type FileOptions = Omit<z.input<typeof fileSchema>, 'path'>;

const completionSchema = z.object({ choices: z.tuple([z.object({ message: messageSchema })]) });

/** A trial whose loop is yours. Calls may overlap. One throws a SandboxError with the code "ended" once the agent has. */
export class Sandbox implements AsyncDisposable {
  private readonly left = new AbortController();
  private readonly signal: AbortSignal;
  private keeper: NodeJS.Timeout | undefined;
  private commands = 0;
  private isSettled = false;
  /** Whether the agent is known to have ended this step. */
  private hasEnded = false;
  /** The task's current step. */
  briefing!: Briefing;

  /** @internal Use `client.sandbox`. */
  constructor(
    readonly id: string,
    private readonly trials: Trials,
    private readonly doors: Doors,
    private readonly backstop: AbortSignal,
  ) {
    this.signal = AbortSignal.any([backstop, this.left.signal]);
  }

  get instruction(): string {
    return this.briefing.instruction;
  }

  /** @internal Waits for the sandbox, and keeps it from idling out. */
  async enter(step?: number): Promise<void> {
    this.briefing = await this.doors.briefing({ id: this.id, step, signal: this.signal });
    this.hasEnded = false;
    this.commands = Math.max(this.commands, this.briefing.next_command);
    clearInterval(this.keeper);
    // Weakly, so that a sandbox which its owner has dropped does idle out.
    const self = new WeakRef(this);
    const keeper = (this.keeper = setInterval(() => {
      const box = self.deref();
      if (box) box.doors.briefing(box.target).catch(() => undefined);
      else clearInterval(keeper);
    }, 250 * this.briefing.idle_timeout_sec).unref());
  }

  async run(command: string, { stdin, ...options }: CommandOptions = {}): Promise<Outcome> {
    const input =
      stdin instanceof Uint8Array ? { stdin_base64: Buffer.from(stdin).toString('base64') } : { stdin };
    const order = parseInput(orderSchema, { command, ...options, ...input }, 'Invalid command');
    const [n, target] = [this.commands++, this.target];
    return this.patiently(() => this.doors.run(target, n, order));
  }

  /** `content` may be a function that opens a stream. It is called again if the worker is interrupted. */
  async write(
    path: string,
    content: string | Uint8Array | (() => Readable),
    options: FileOptions = {},
  ): Promise<void> {
    const file = parseInput(fileSchema, { path, ...options }, 'Invalid file');
    const open =
      typeof content === 'function' ? content : (): Readable => Readable.from([Buffer.from(content)]);
    await this.patiently(() => {
      const source = open();
      return this.doors.write(this.target, file, source).finally(() => source.destroy());
    });
  }

  async read(path: string, options: FileOptions = {}): Promise<Buffer> {
    for (let tries = 1; ; tries++) {
      const stream = await this.stream(path, options);
      try {
        return await buffer(stream);
      } catch (error) {
        if (tries === 3) throw error;
      }
    }
  }

  /** The same as a stream, which fails if the worker is interrupted. */
  async stream(path: string, options: FileOptions = {}): Promise<Readable> {
    const file = parseInput(fileSchema, { path, ...options }, 'Invalid file');
    return this.patiently(() => this.doors.read(this.target, file));
  }

  /** The policy's next message. Send the whole conversation each time, and the trial keeps its exact tokens. */
  async chat(messages: Message[], tools?: object[]): Promise<Message> {
    const call = {
      id: randomUUID(),
      isKeyed: true,
      path: '/chat/completions',
      headers: {},
      body: JSON.stringify({ messages, tools }),
    };
    const { status, body } = await this.patiently(() => this.doors.ask(this.target, call));
    if (status !== 200) throw new InputError(`The model's route refuses this: ${body}`);
    return completionSchema.parse(JSON.parse(body)).choices[0].message;
  }

  /** Has this step of the task verified. Gives whether another has begun, with its own `instruction`. */
  async nextStep(): Promise<boolean> {
    if (this.isSettled || this.left.signal.aborted) return false;
    const { step, steps } = this.briefing;
    await this.doors.submit(this.target);
    try {
      if (step + 1 < steps) await this.enter(step + 1);
    } catch (error) {
      if (!hasEnded(error)) throw error;
    }
    this.isSettled = this.briefing.step === step;
    return !this.isSettled;
  }

  /** Has the work verified, in this step and any that follow. It also gives the result of a trial that ended otherwise. */
  async submit(): Promise<TrialResult> {
    while (await this.nextStep());
    clearInterval(this.keeper);
    return this.trials.result(this.id, this.backstop);
  }

  /** Cancels the trial unless it was submitted or its agent has ended, and waits for its cleanup. */
  async close(): Promise<void> {
    // A cancel would turn the policy's score into a null, so any later steps are verified as they are.
    if (this.hasEnded && !this.signal.aborted) while (await this.nextStep());
    clearInterval(this.keeper);
    if (this.isSettled) return;
    this.left.abort(new SandboxError('ended', `The sandbox of "${this.id}" is closed.`));
    const cleanup = AbortSignal.timeout(CLEANUP_WAIT_MS);
    if (await despiteOutage(() => this.trials.cancel(this.id), cleanup))
      await this.trials.wait(this.id, cleanup);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  private get target(): Target {
    return { id: this.id, step: this.briefing.step, signal: this.signal };
  }

  private async patiently<T>(call: () => Promise<T>): Promise<T> {
    for (;;) {
      try {
        this.signal.throwIfAborted();
        return await despiteOutage(call, this.signal);
      } catch (error) {
        this.hasEnded ||= hasEnded(error);
        if (!(error instanceof HostSilentError) || this.signal.aborted) throw error;
      }
    }
  }
}
