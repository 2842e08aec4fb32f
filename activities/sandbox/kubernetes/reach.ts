/** Whether a pod can be reached, as far as its connections and its status tell. */
import { CutOffError, RunnerGoneError } from '../runner';
import { SandboxLostError } from '../sandbox';
import type { Cluster } from './cluster';
import type { Witness } from './exec';
import { CONTAINER } from './manifest';
import type { Followed } from './pods';
import { isNodeSilent } from './status';

/** Longer than a cluster waits by default before it deletes the pods of a lost node. */
const LONGEST_CUT_MS = 600_000;
/** Tries come more often than this while anything waits for the sandbox. */
const RECENT_MS = 60_000;
/** A command could replace bash with something that always succeeds, which must not pass for an outage. */
const MOST_QUIET_CUTS = 100;
/** How long a command may take to make the working directory anew. No shell starts without it. */
const HOMELESS_MS = 60_000;

export class Reach implements Witness {
  private cut?: { since: number; why: string };
  private cutAt = -Infinity;
  private heardAt = -Infinity;
  private silentSince?: number;
  private homelessSince?: number;
  private quietCuts = 0;

  constructor(
    private readonly cluster: Cluster,
    private readonly followed: Followed,
  ) {}

  get isCutOff(): boolean {
    return this.cut !== undefined && Date.now() - this.cutAt < RECENT_MS;
  }

  /** A pod can stay marked as not ready after its node is back, so an answer from it counts for more. */
  get isNodeSilent(): boolean {
    this.silentSince = isNodeSilent(this.followed.pod) ? (this.silentSince ?? Date.now()) : undefined;
    const isSilent = this.heardAt < (this.silentSince ?? -Infinity);
    if (isSilent) this.cutAt = Date.now();
    return isSilent;
  }

  get wasJustCutOff(): boolean {
    return this.isNodeSilent || Date.now() - this.cutAt < RECENT_MS;
  }

  /** Set once it has been out of reach for too long. */
  loss(): SandboxLostError | undefined {
    const silence = this.isNodeSilent
      ? { since: this.silentSince, why: 'its node does not report' }
      : undefined;
    const { since = Infinity, why = '' } = (this.isCutOff ? this.cut : silence) ?? {};
    if (Date.now() - since < LONGEST_CUT_MS) return undefined;
    return new SandboxLostError(`it was out of reach for over ${LONGEST_CUT_MS / 1000} s: ${why}`);
  }

  noteCut({ message }: CutOffError): void {
    this.cut = { since: (this.isCutOff && this.cut?.since) || Date.now(), why: message };
    this.cutAt = Date.now();
  }

  /** What a failure to open a shell counts as. A missing folder is waited for like a cut, but is the policy's doing. */
  ofRefusal(error: unknown): unknown {
    if (error instanceof CutOffError) this.noteCut(error);
    if (!(error instanceof RunnerGoneError && error.message.includes('chdir to cwd'))) return error;
    this.homelessSince ??= Date.now();
    return Date.now() - this.homelessSince < HOMELESS_MS ? new CutOffError(error.message) : error;
  }

  heard(): void {
    [this.heardAt, this.cut] = [Date.now(), undefined];
  }

  noteOpened(): void {
    this.homelessSince = undefined;
  }

  isSuccessACut(): boolean {
    return ++this.quietCuts <= MOST_QUIET_CUTS;
  }

  nodeAnswers(): Promise<boolean> {
    const asked = {
      name: this.followed.name,
      namespace: this.cluster.namespace,
      container: CONTAINER.sandbox,
    };
    return this.cluster
      .core((api) => api.readNamespacedPodLog({ ...asked, limitBytes: 1 }))
      .then(
        () => true,
        () => false,
      );
  }
}
