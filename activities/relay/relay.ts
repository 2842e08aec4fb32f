/** The worker's end of the relay. It goes over the sandbox's own channel, so it needs no network. */
import { readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { clip } from '../../core/errors';
import { untilAborted } from '../../system/shared-work';
import { WorkClock } from '../../system/work-clock';
import { nodeCommand } from '../programs/node';
import { housekeep, type Caller } from '../sandbox/housekeeping/housekeep';
import { RunnerGoneError } from '../sandbox/runner';
import { SandboxBrokenError, type Sandbox } from '../sandbox/sandbox';
import { sh } from '../sandbox/shell';
import { HOLDS } from './dialects';
import { frameReader, LIMITS, type Answer, type Call, type RelayConfig } from './protocol';

const RELINK_DELAYS_MS = [0, 100, 400, 1500];
const HELLO_MS = 20_000;

/** Compiled, even where the worker runs from its sources. */
const serverSource = (): string =>
  readFileSync(
    join(dirname(require.resolve('trialflow/package.json')), 'dist/activities/relay/server.js'),
    'utf8',
  );

export interface Listener {
  /** `ownMs` is the time for which the program has had no call waiting, as measured in the sandbox. */
  linked(ownMs: number): void;
  /** A call that is not answered yet comes again with each new link. */
  answer(call: Call): Promise<Answer>;
}

const gone = (): SandboxBrokenError => new SandboxBrokenError('the relay to the model was killed', true);

export class Relay {
  private readonly pending = new Map<string, number>();
  private send?: (line: string) => void;

  private constructor(
    private readonly sandbox: Sandbox,
    private readonly caller: Caller,
    readonly url: string,
    readonly key: string,
    /** Opens descriptor 3 to the relay, and says the secret. */
    private readonly dial: string,
  ) {}

  /** Finds the one that an earlier attempt started. `node` is the folder of its Node in the sandbox. */
  static async start(sandbox: Sandbox, caller: Caller, node: string): Promise<Relay> {
    const [key, secret] = [caller.commandId('relay key'), caller.commandId('relay secret')];
    const config: RelayConfig = { key, secret, holds: HOLDS, limits: LIMITS };
    const file = `${sandbox.paths.state}/relay.cjs`;
    const script = sh`echo 0 2>/dev/null >/proc/self/oom_score_adj
      rm -rf -- ${file} && printf %s ${serverSource()} >${file} || exit
      { exec -c `.concat(
      nodeCommand(node),
      sh` --max-semi-space-size=2 ${file} <<<${JSON.stringify(config)} 2>&1 & } |
      while IFS= read -r line; do echo "$line"; [[ $line != listening* ]] || break; done`,
    );
    const { output } = await housekeep(sandbox, caller, 'start the relay', script);
    const [, port, linkPort] = /^listening (\d+) (\d+)$/m.exec(output) ?? [];
    if (linkPort === undefined)
      throw new SandboxBrokenError(`the relay to the model did not start: ${clip(output.trim(), 500)}`, true);
    const dial = sh`exec 3<>/dev/tcp/127.0.0.1/${linkPort} && printf '%s ' ${secret} >&3`;
    return new Relay(sandbox, caller, `http://127.0.0.1:${port ?? ''}`, key, dial);
  }

  /** Answers calls until `signal` aborts, the listener throws, or the relay is gone. */
  async serve(listener: Listener, signal: AbortSignal): Promise<never> {
    const failure = new AbortController();
    const over = AbortSignal.any([signal, failure.signal]);
    for (let misses = 0; misses < RELINK_DELAYS_MS.length; misses++) {
      await untilAborted(sleep(RELINK_DELAYS_MS[misses]), over);
      this.caller.assertCurrent();
      const wasLinked = await this.link(listener, over, (error) => failure.abort(error));
      if (wasLinked || this.sandbox.isStalled()) misses = 0;
    }
    // A command finds out if it is the sandbox that has gone.
    await housekeep(this.sandbox, this.caller, `miss the relay ${this.caller.attempt}`, ':');
    throw gone();
  }

  /** The calls that the program never got the answer to. */
  async abandoned(): Promise<string[]> {
    const script = `${this.dial} && echo abandoned >&3 && read -r ids <&3 && echo "$ids"`;
    const { returncode, output } = await housekeep(this.sandbox, this.caller, 'ask the relay', script);
    if (returncode !== 0) throw gone();
    return output.split(/\s+/).filter(Boolean);
  }

  async quit(): Promise<void> {
    await housekeep(this.sandbox, this.caller, 'end the relay', `${this.dial} && echo quit >&3`);
  }

  /** Gives, once the link has closed, whether the relay had answered on it. */
  private async link(
    listener: Listener,
    signal: AbortSignal,
    fail: (error: unknown) => void,
  ): Promise<boolean> {
    // The relay hangs up on a line that is no answer, so either direction's end closes both.
    const script = `${this.dial} && echo link >&3 || exit; { cat; echo; } <&0 >&3 2>&3 & exec cat <&3`;
    const channel = await this.sandbox.attach(script, this.sandbox.admin).catch((error: unknown) => {
      if (!(error instanceof RunnerGoneError)) throw error;
    });
    if (!channel) return false;
    let isLinked = false;
    const clock = new WorkClock(this.sandbox.isStalled);
    const closed = new Promise<void>((resolve) => {
      clock.after(HELLO_MS, resolve);
      channel.stdin.on('error', resolve);
      channel.stderr.resume();
      const read = frameReader((frame, body) => {
        if (frame.type === 'call') return void this.pass({ ...frame, body }, listener).catch(fail);
        isLinked = true;
        clock.stop();
        listener.linked(frame.own_ms);
      });
      for (const ending of ['end', 'close', 'error']) channel.stdout.on(ending, resolve);
      channel.stdout.on('data', (chunk: Buffer) => {
        if (!signal.aborted && !read(chunk)) fail(new SandboxBrokenError('the relay sent too much', true));
      });
    });
    this.send = (line) => channel.stdin.write(line);
    try {
      await untilAborted(closed, signal);
      return isLinked;
    } finally {
      clock.stop();
      this.send = undefined;
      channel.close();
    }
  }

  private async pass(call: Call, listener: Listener): Promise<void> {
    if (this.pending.has(call.id)) return;
    this.pending.set(call.id, call.body.length);
    // The real relay keeps to the limits.
    const bytes = [...this.pending.values()].reduce((sum, size) => sum + size, 0);
    if (this.pending.size > LIMITS.calls || bytes > LIMITS.allBytes)
      throw new SandboxBrokenError('the relay sent too much', true);
    const answer = await listener.answer(call);
    this.pending.delete(call.id);
    this.caller.assertCurrent();
    this.send?.(`${Buffer.from(JSON.stringify({ id: call.id, ...answer })).toString('base64')}\n`);
  }
}
