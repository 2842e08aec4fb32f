import type { Context } from '@temporalio/activity';
import { EventEmitter, once } from 'node:events';
import { HEARTBEAT_TIMEOUT_MS } from '../../core/deadlines';
import { untilAborted } from '../../system/shared-work';
import type { Lease } from '../state/lease';
import type { PhaseOutcome } from '../state/outcomes';
import type { Doings } from './doings';

/** For this many heartbeat timeouts, work goes on after Temporal has given up on its attempt, for the next to take it over. */
const LINGER_TIMEOUTS = 3;

/** One execution of a phase. Several of Temporal's attempts may attend it in turn. */
export class Job {
  readonly controller = new AbortController();
  readonly outcome: Promise<PhaseOutcome>;
  private readonly events = new EventEmitter();
  private attendants = 0;
  private linger?: NodeJS.Timeout;

  constructor(
    readonly lease: Lease,
    readonly name: string,
    public doings: Doings,
    start: (job: Job) => Promise<PhaseOutcome>,
  ) {
    this.outcome = start(this).finally(() => clearTimeout(this.linger));
  }

  get isAttended(): boolean {
    return this.attendants > 0;
  }

  async attend({ cancellationSignal: cancelled, info }: Context): Promise<PhaseOutcome> {
    this.attendants++;
    clearTimeout(this.linger);
    this.events.emit('attended');
    try {
      return await untilAborted(this.outcome, cancelled);
    } finally {
      if (--this.attendants === 0 && cancelled.aborted)
        this.linger = setTimeout(
          () => this.controller.abort(),
          LINGER_TIMEOUTS * (info.heartbeatTimeoutMs ?? HEARTBEAT_TIMEOUT_MS),
        ).unref();
    }
  }

  async wanted(): Promise<void> {
    if (this.attendants === 0) await once(this.events, 'attended', { signal: this.controller.signal });
  }
}
