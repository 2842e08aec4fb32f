/** Drives the sandbox in a running pod. */
import { createHash } from 'node:crypto';
import { readdirSync } from 'node:fs';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { HOUSEKEEPING_MS } from '../../../core/deadlines';
import { WorkClock } from '../../../system/work-clock';
import { containerPaths, isRoot } from '../container';
import { archive } from '../docker/build-context';
import { CutOffError, RunnerGoneError, type Channel } from '../runner';
import type { Backend } from '../runner-sandbox';
import { SandboxLostError, type SandboxPaths } from '../sandbox';
import { bundledScript, sh, SYSTEM_PATH } from '../shell';
import type { Outside } from '../vitals';
import { Exec } from './exec';
import type { Followed, Pods } from './pods';
import { Reach } from './reach';
import { fateOf } from './status';

/** An exec cannot choose its user. The runtime's HOME is root's, unless the image or the task set another. */
const becoming = (user: string): string =>
  `${bundledScript('sandbox/become.sh')}variables=()
  while IFS= read -r -d '' entry; do [[ $entry == HOME=/root ]] || variables+=("$entry"); done <"/proc/$$/environ"
  ${sh`become_runner ${user}`} "\${variables[@]}"\n`;

/** Prints the digest of what arrived, since an input that was cut short can look whole to tar. */
const unpacking = (path: string): string =>
  sh`PATH=${SYSTEM_PATH}:$PATH; set -o pipefail; mkdir -p -- ${path} &&`.concat(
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
  private readonly reach: Reach;

  constructor(
    private readonly pods: Pods,
    private readonly followed: Followed,
    { user, workdir }: { user: string; workdir: string },
    private readonly isExposed: () => boolean,
  ) {
    this.paths = containerPaths(workdir);
    [this.admin, this.defaultUser] = isRoot(user) ? [] : ['0', user];
    const reach = (this.reach = new Reach(pods.cluster, followed));
    const remote = {
      isCutOff: () => reach.isCutOff && !this.knownFate(),
      isNodeSilent: () => reach.isNodeSilent && !this.knownFate(),
      wasJustCutOff: () => reach.wasJustCutOff,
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
    const clock = new WorkClock(() => this.reach.isNodeSilent);
    const wind = (): void =>
      clock.after(clock.elapsedMs + HOUSEKEEPING_MS.bulk, () =>
        exec.close(new RunnerGoneError('tar hung', true)),
      );
    wind();
    exec.stdin.write(`${unpacking(path)}\n`);
    const hashed = async function* (chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
      for await (const chunk of chunks) {
        hash.update(chunk);
        wind();
        yield chunk;
      }
    };
    pipeline(packed, hashed, exec.stdin).catch((error: unknown) => exec.close(error as Error));
    try {
      const [said, complaint] = await Promise.all([text(exec.stdout), text(exec.stderr)]);
      if (complaint && !said.includes('whole')) throw new RunnerGoneError(complaint.trim().slice(-500));
      if (!said.includes(hash.copy().digest('hex'))) throw new Error(`The upload to ${path} was cut short`);
    } finally {
      clock.stop();
      packed.destroy();
      exec.close();
    }
  }

  /** The first stands: a pod that ran out of memory may be deleted later. */
  private knownFate(): Error | undefined {
    return (this.fate ??= fateOf(this.followed, this.isExposed()) ?? this.reach.loss());
  }

  private async exec(): Promise<Exec> {
    const { followed, reach } = this;
    // Its name may be another pod's by now.
    const fate = this.knownFate();
    if (fate) throw fate;
    const exec = await Exec.open(this.pods.cluster, followed.name, reach).catch((error: unknown) => {
      this.isInDoubt = true;
      throw reach.ofRefusal(error);
    });
    reach.noteOpened();
    // The connection to a lost node stays open, and says nothing.
    const look = (): void => {
      if (this.knownFate()) exec.close(new CutOffError('its pod has ended'));
    };
    followed.on('change', look);
    look();
    void exec.ended.then((error) => {
      followed.off('change', look);
      this.isInDoubt = true;
      if (error instanceof CutOffError) reach.noteCut(error);
    });
    return exec;
  }
}
