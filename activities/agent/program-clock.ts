import { WorkClock } from '../../system/work-clock';
import type { Session } from './session';

/** After a worker's return, a program that has exited meanwhile gets this long to be noticed. */
const NOTICE_MS = 2000;

/** Charges the agent for a program's own time and for sampling. While a call waits on anything else, the clock stands still. */
export class ProgramClock {
  /** Rejects with the ending when the agent's time is up. */
  readonly timeUp: Promise<never>;
  private expire: (ending: unknown) => void = () => undefined;
  private running: WorkClock | undefined;
  private calls = 0;
  private isOver = false;

  constructor(private readonly session: Session) {
    this.timeUp = new Promise((_resolve, reject) => (this.expire = reject));
    this.start(session.context.attempt > 1 ? NOTICE_MS : 0);
  }

  async during<T>(call: () => Promise<T>): Promise<T> {
    this.calls++;
    this.pause();
    try {
      return await call();
    } finally {
      this.calls--;
      this.start();
    }
  }

  /** Charges time that passed while no worker was there. */
  add(ms: number): void {
    this.pause();
    this.session.spend(Math.max(ms, 0));
    this.start(NOTICE_MS);
  }

  stop(): void {
    this.isOver = true;
    this.pause();
  }

  private start(leastMs = 0): void {
    if (this.calls > 0 || this.isOver) return;
    this.session.context.report({ turn: this.session.turn, doing: 'command' });
    this.running = new WorkClock(this.session.sandbox.isStalled);
    this.running.after(Math.max(this.session.rawTimeLeftMs(), leastMs), () => {
      this.pause();
      try {
        this.session.timeLeftMs();
        this.start();
      } catch (ending) {
        this.expire(ending);
      }
    });
  }

  private pause(): void {
    this.session.spend(this.running?.stop() ?? 0);
    this.running = undefined;
  }
}
