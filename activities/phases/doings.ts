import { clip } from '../../core/errors';
import { doingIn } from '../../core/progress';
import type { Progress } from '../../core/result';

const BRIEF_LENGTH = 200;

/** What one phase of a trial is doing. */
export class Doings {
  now: Progress;
  /** Calls of the policy that have got past any pause, and have not ended. */
  callsUnderWay = 0;

  constructor(phase: string, lastError: string | undefined) {
    this.now = {
      doing: doingIn(phase),
      turn: 0,
      since: new Date().toISOString(),
      last_error: lastError ?? null,
    };
  }

  /** Small enough for every heartbeat. */
  get brief(): Progress {
    const { command } = this.now;
    return command === undefined ? this.now : { ...this.now, command: clip(command, BRIEF_LENGTH) };
  }

  report({ doing, turn, command }: Pick<Progress, 'doing' | 'turn' | 'command'>): void {
    const { now } = this;
    if (doing === now.doing && turn === now.turn && command === now.command) return;
    // A call that has failed stays "retrying" through its further tries.
    if (doing === 'sampling' && now.doing === 'retrying' && turn === now.turn) return;
    this.now = { doing, turn, command, since: new Date().toISOString(), last_error: now.last_error };
  }

  wait(why: string | undefined): void {
    this.now = { ...this.now, waiting: why && clip(why, 2 * BRIEF_LENGTH) };
  }

  retrying(cause: string): void {
    this.report({ doing: 'retrying', turn: this.now.turn });
    this.now = { ...this.now, last_error: cause };
  }
}
