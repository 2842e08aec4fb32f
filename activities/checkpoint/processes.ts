/** Reads what files.sh says of a sandbox's processes. They are not kept, so they decide whether a checkpoint is exact. */
import { clip } from '../../core/errors';
import type { FileRecord } from './changes';

/** What each start of a service makes anew. */
const RUNTIME = /^\.\/(run|var\/run|var\/lock|dev)(\/|$)|\.pid$/;

const valuesOf = (output: string, pattern: RegExp): string[][] =>
  [...output.matchAll(pattern)].map((match) => match.slice(1));

/** The image's own processes and the set-up's. A new sandbox has started them before any file is put back. */
class Services {
  constructor(
    /** The files that they write, and whether they read them too. */
    readonly open: Map<string, boolean>,
    /** Root cannot look at another user's open files, so for these the owner must tell. */
    private readonly users: Set<string>,
  ) {}

  /** Whether the new sandbox's services have made their own. */
  own({ path, uid }: FileRecord): boolean {
    return (
      RUNTIME.test(path) || this.open.has(path) || (/^\.\/var\/(lib|log)\//.test(path) && this.users.has(uid))
    );
  }

  /** Why one of these cannot be put back under them, such as a database's. A log can. */
  clashWith(written: FileRecord[]): string | undefined {
    const held = written.find(
      ({ type, path, uid }) =>
        type === 'f' &&
        (this.open.get(path) === true || (path.startsWith('./var/lib/') && this.users.has(uid))),
    );
    return held && `a service of the image was using ${clip(held.path.slice(1), 200)}, which has changed`;
  }
}

export class Processes {
  private readonly all: string[][];

  constructor(private readonly output: string) {
    this.all = valuesOf(output, /^process (\d+) (\d+) (\S+) (.*)$/gm);
  }

  /** What would not come back with the files, by an id that stays while it does. */
  get signs(): Map<string, string> {
    const signs = this.all.flatMap(([, , id = '-', name = '']): [string, string][] =>
      id === '-' ? [] : [[id, `its process ${clip(name, 100)} was running`]],
    );
    const [[sum = ''] = []] = valuesOf(this.output, /^network (\d+)/gm);
    return new Map([
      ...signs,
      [`network ${sum}`, '/etc/hosts, /etc/hostname or /etc/resolv.conf had changed'],
    ]);
  }

  /** Those whose signs are not `known` from before the agent acted are the agent's. */
  services(known = [...this.signs.keys()]): Services {
    const theirs = this.all.filter(([, , id = '-']) => id === '-' || known.includes(id));
    const pids = new Set(theirs.map(([pid]) => pid));
    const open = new Map<string, boolean>();
    for (const [pid, mode, text = ''] of valuesOf(this.output, /^open \/proc\/(\d+)\/fd (\d)\d* (.*)$/gm)) {
      const path = Buffer.from(text).toString('latin1');
      if (pids.has(pid)) open.set(path, open.get(path) === true || mode === '7');
    }
    // Process 1 is trialflow's, and has the agent's user.
    return new Services(
      open,
      new Set(theirs.flatMap(([pid, uid = '0']) => (pid === '1' || uid === '0' ? [] : uid))),
    );
  }
}
