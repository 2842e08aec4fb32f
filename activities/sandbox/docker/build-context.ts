import dockerignore from '@balena/dockerignore';
import { realpathSync } from 'node:fs';
import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import type { Readable } from 'node:stream';
import { pack } from 'tar-fs';
import { FileSet } from '../../../system/file-set';
import { readText } from '../../../system/files';

/** A tar archive of a folder, owned by root as Docker's own client sends it. */
export function archive(
  dir: string,
  options: { keep?: (name: string) => boolean; prefix?: string; entries?: string[] } = {},
): Readable {
  const { keep = () => true, prefix = '.', entries } = options;
  const root = join(realpathSync(dir), '/');
  return pack(root, {
    entries,
    ignore: (path) => !keep(path.slice(root.length)),
    map: (header) => ({ ...header, name: join(prefix, header.name), uid: 0, gid: 0 }),
  }) as unknown as Readable;
}

/** The files of a task's `environment/` that Docker would be sent. */
export class BuildContext extends FileSet {
  static async read(dir: string, dockerfile = 'Dockerfile'): Promise<BuildContext> {
    const ignored = readText(join(dir, `${dockerfile}.dockerignore`)) ?? readText(join(dir, '.dockerignore'));
    const rules = dockerignore({ ignorecase: false }).add(ignored ?? '');
    const kept = new Set<string>();
    const walk = async (folder: string): Promise<boolean> => {
      let any = false;
      for (const entry of await readdir(join(dir, folder), { withFileTypes: true })) {
        const name = join(folder, entry.name);
        // An ignored folder may hold a file that a later rule takes back.
        const holdsKept = entry.isDirectory() && (await walk(name));
        if (holdsKept || name === dockerfile || !rules.ignores(name)) {
          kept.add(name);
          any = true;
        }
      }
      return any;
    };
    await walk('.');
    return new BuildContext(dir, [...kept].sort());
  }

  archive(): Readable {
    const names = new Set(this.names);
    return archive(this.dir, { keep: (name) => names.has(name) });
  }
}

/** Hashes a context again only when its files may have changed. */
export class ContextHashes {
  private readonly known = new Map<string, { fingerprint: string; hash: string }>();

  async of(context: BuildContext): Promise<string> {
    const fingerprint = await context.fingerprint();
    let known = this.known.get(context.dir);
    if (known?.fingerprint !== fingerprint) {
      known = { fingerprint, hash: (await context.hash()).slice(0, 32) };
      this.known.set(context.dir, known);
    }
    return known.hash;
  }
}
