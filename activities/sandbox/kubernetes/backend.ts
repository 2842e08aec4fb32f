/** Drives the sandbox in a running pod. */
import { createHash } from 'node:crypto';
import { readdirSync } from 'node:fs';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { HOUSEKEEPING_MS } from '../../../core/deadlines';
import { containerPaths, isRoot } from '../container';
import { archive } from '../docker/build-context';
import { CutOffError, RunnerGoneError, type Channel } from '../runner';
import type { Backend } from '../runner-sandbox';
import { SandboxLostError, type SandboxPaths } from '../sandbox';
import { bundledScript, sh } from '../shell';
import type { Outside } from '../vitals';
import { Exec, SilenceError } from './exec';
import { CONTAINER } from './manifest';
import type { Followed, Pods } from './pods';
import { fateOf, hasMemoryLimit, isNodeSilent } from './status';

/** Longer than a cluster waits by default before it deletes the pods of a lost node. */
const LONGEST_CUT_MS = 600_000;
/** Tries come every few seconds while anything waits for the sandbox. */
const STALE_CUT_MS = 60_000;
/** A command could replace bash with something that always succeeds, which must not pass for an outage. */
const MOST_QUIET_CUTS = 30;

/** An exec cannot choose its user. The runtime's HOME is root's, unless the image or the task set another. */
const becoming = (user: string): string =>
  `${bundledScript('sandbox/become.sh')}variables=()
  while IFS= read -r -d '' entry; do [[ $entry == HOME=/root ]] || variables+=("$entry"); done <"/proc/$$/environ"
  ${sh`become_runner ${user}`} "\${variables[@]}"\n`;

/** Prints the digest of what arrived, since an input that was cut short can look whole to tar. */
const unpacking = (path: string): string =>
  sh`PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH; set -o pipefail; mkdir -p -- ${path} &&`.concat(
    sh` { tee /dev/fd/3 | { tar -xpf - -C ${path} >&2 && cat >/dev/null; }; } 3>&1 | sha256sum && echo whole; exit 1`,
  );

export class PodBackend implements Backend {
  readonly paths: SandboxPaths;
  readonly admin: string | undefined;
  readonly defaultUser: string | undefined;
  readonly ownCgroup = true;
  readonly outside: Outside;
  private fate: Error | undefined;
  /** A connection has ended or failed since the pod was last read. */
  private isInDoubt = false;
  private quietCuts = 0;
  private cut?: { since: number; lastAt: number; why: string };

  constructor(
    private readonly pods: Pods,
    private readonly followed: Followed,
    { user, workdir }: { user: string; workdir: string },
    private readonly isExposed: () => boolean,
  ) {
    this.paths = containerPaths(workdir);
    [this.admin, this.defaultUser] = isRoot(user) ? [] : ['0', user];
    const remote = {
      isCutOff: () => Date.now() - (this.cut?.lastAt ?? 0) < STALE_CUT_MS,
      isNodeSilent: () => isNodeSilent(followed.pod),
      hasMemoryLimit: hasMemoryLimit(followed.pod),
    };
    this.outside = { disks: [], remote };
  }

  async connect(user = this.defaultUser): Promise<Channel> {
    const exec = await this.exec();
    if (user !== undefined && !['0', 'root'].includes(user)) exec.stdin.write(becoming(user));
    return exec;
  }

  /** The shell stays, to exit with a code that no cut gives, and since containerd ends the input of an exec whose standard error has closed. */
  attaching(script: string): string {
    return `(${script}); exit 1`;
  }

  /** Asks the API server only after a connection has ended. Otherwise the watch knows. */
  async diagnose(): Promise<void> {
    if (this.isInDoubt && !this.knownFate()) {
      this.isInDoubt = false;
      await this.pods.refresh(this.followed).catch(() => (this.isInDoubt = true));
    }
    const fate = this.knownFate();
    if (fate) throw fate;
    if (this.cut && this.cut.lastAt - this.cut.since > LONGEST_CUT_MS)
      throw new SandboxLostError(`it was out of reach for over ${LONGEST_CUT_MS / 1000} s: ${this.cut.why}`);
  }

  /** A pod that is being evicted runs on for a moment, perhaps without its ENTRYPOINT's services. */
  assertServed(): Promise<void> {
    const fate = this.knownFate();
    return fate instanceof SandboxLostError ? Promise.reject(fate) : Promise.resolve();
  }

  async upload(hostDir: string, path: string): Promise<void> {
    const [exec, hash] = [await this.exec(), createHash('sha256')];
    // Without its ".", a folder that exists keeps its owner and mode.
    const packed = Readable.from(archive(hostDir, { entries: readdirSync(hostDir) }));
    const hung = setTimeout(() => exec.close(new RunnerGoneError('tar hung')), HOUSEKEEPING_MS.bulk);
    exec.stdin.write(`${unpacking(path)}\n`);
    const hashed = async function* (chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
      for await (const chunk of chunks) yield (hash.update(chunk), chunk);
    };
    pipeline(packed, hashed, exec.stdin).catch((error: unknown) => exec.close(error as Error));
    try {
      const [said, complaint] = await Promise.all([text(exec.stdout), text(exec.stderr)]);
      if (complaint && !said.includes('whole')) throw new RunnerGoneError(complaint.trim().slice(-500));
      if (!said.includes(hash.copy().digest('hex'))) throw new Error(`The upload to ${path} was cut short`);
    } finally {
      clearTimeout(hung);
      packed.destroy();
      exec.close();
    }
  }

  /** The first stands: a pod that ran out of memory may be deleted later. */
  private knownFate(): Error | undefined {
    return (this.fate ??= fateOf(this.followed, this.isExposed()));
  }

  private async exec(): Promise<Exec> {
    const { followed } = this;
    // Its name may be another pod's by now.
    const fate = this.knownFate();
    if (fate) throw fate;
    const exec = await Exec.open(
      this.pods.cluster,
      followed.name,
      () => ++this.quietCuts <= MOST_QUIET_CUTS,
    ).catch(async (error: unknown) => {
      const failure = error instanceof SilenceError ? await this.silenceOf(error) : error;
      this.noteEnd(failure);
      throw failure;
    });
    this.cut = undefined;
    // The connection to a lost node stays open, and says nothing.
    const look = (): void => {
      if (this.knownFate()) exec.close(new CutOffError('its pod has ended'));
    };
    followed.on('change', look);
    look();
    void exec.ended.then((error) => {
      followed.off('change', look);
      this.noteEnd(error);
    });
    return exec;
  }

  private noteEnd(error: unknown): void {
    this.isInDoubt = true;
    if (!(error instanceof CutOffError)) return;
    const since = this.cut && this.outside.remote?.isCutOff() ? this.cut.since : Date.now();
    this.cut = { since, lastAt: Date.now(), why: error.message };
  }

  /** A container's log comes from the kubelet and the runtime alone. If they answer, it is the sandbox that hangs. */
  private silenceOf({ message }: SilenceError): Promise<Error> {
    const { cluster } = this.pods;
    const asked = { name: this.followed.name, namespace: cluster.namespace, container: CONTAINER.sandbox };
    return cluster
      .core((api) => api.readNamespacedPodLog({ ...asked, limitBytes: 1 }))
      .then(
        () => new RunnerGoneError(message, true),
        () => new CutOffError('its node does not answer'),
      );
  }
}
