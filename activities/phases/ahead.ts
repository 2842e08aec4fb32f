import { setTimeout as sleep } from 'node:timers/promises';
import { untilAborted } from '../../system/shared-work';
import type { Lease } from '../state/lease';
import type { PhaseOutcome } from '../state/outcomes';
import type { Ahead } from './context';
import { Doings } from './doings';
import { Job } from './job';

/** The process that does the work renews its claim this often. One that has not for `lapsed` is dead or frozen. */
const CLAIM_MS = { renewed: 500, lapsed: 3000, look: 50 };
/** As attempts at it. */
const [OWNER, TAKER] = [1, 2];

/** Work that one phase begins and a later one wants. Temporal knows nothing of it, so the later one can always do without. */
export class WorkAhead {
  private readonly jobs = new Map<string, Job>();

  running(): Job[] {
    return [...this.jobs.values()];
  }

  begin(lease: Lease, phase: string, work: (job: Job) => Promise<unknown>): void {
    const [{ fence, outcomes }, name] = [lease, `${phase}-ahead`];
    const key = `${lease.name}/${name}`;
    const play = async (job: Job): Promise<PhaseOutcome> => {
      fence.claim(name, OWNER);
      const renewal = setInterval(() => {
        try {
          fence.claim(name, OWNER);
        } catch {
          job.controller.abort();
        }
      }, CLAIM_MS.renewed);
      const value = await work(job).finally(() => clearInterval(renewal));
      fence.assertCurrent(name, OWNER);
      // What an interrupted run saw says nothing of the trial.
      return outcomes.settle(name, job.controller.signal.aborted ? {} : { value });
    };
    const start = (job: Job): Promise<PhaseOutcome> =>
      play(job)
        .catch(() => ({}))
        .finally(() => this.jobs.delete(key));
    this.jobs.set(key, new Job(lease, name, new Doings(name, undefined), start));
  }

  async take(lease: Lease, phase: string, taker: Job): Promise<Ahead | undefined> {
    const [{ fence, outcomes }, name, { signal }] = [lease, `${phase}-ahead`, taker.controller];
    const job = this.jobs.get(`${lease.name}/${name}`);
    if (job) {
      taker.doings = job.doings;
      return { value: (await untilAborted(job.outcome, signal)).value };
    }
    if (fence.claimedAt(name, OWNER) === undefined) return undefined;
    // Another process of the host may be at it. Drawing again only what is slow would favour short replies.
    const isRenewed = (): boolean => Date.now() - (fence.claimedAt(name, OWNER) ?? 0) < CLAIM_MS.lapsed;
    while (!outcomes.of(name) && isRenewed()) await sleep(CLAIM_MS.look, undefined, { signal });
    fence.claim(name, TAKER);
    return { value: outcomes.of(name)?.value };
  }
}
