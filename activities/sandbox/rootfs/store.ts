import { existsSync, statSync, utimesSync } from 'node:fs';
import { mkdir } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { sha256 } from '../../../core/digest';
import { listDir, readIntact, writeAtomic } from '../../../system/files';
import { withLock } from '../../../system/lock';
import { SharedWork } from '../../../system/shared-work';
import { removeFolder } from '../folders';
import { imageAt, imageSchema, type Image } from '../overlay/image';
import { outlastingOutages } from '../registry';
import { unpack, type Source } from './sources';

const RECORD = 'image.json';

/** The images that this host has unpacked or built, each made once however many trials and processes want it. */
export class ImageStore {
  private readonly work = new SharedWork<Image>();

  constructor(private readonly dir: string) {}

  unpacked(source: Source, signal: AbortSignal): Promise<Image> {
    const { path, identity } = source;
    if (path !== undefined && statSync(path).isDirectory()) return Promise.resolve(imageAt(path));
    const attempt = async (entry: string, shared: AbortSignal): Promise<Image> => {
      const [root, scratch] = [join(entry, 'root'), join(entry, 'scratch')];
      await removeFolder(root);
      await mkdir(scratch, { mode: 0o700 });
      return unpack(source, root, scratch, shared).finally(() => removeFolder(scratch));
    };
    return this.ensure(identity, signal, (entry, shared) =>
      outlastingOutages(() => attempt(entry, shared), shared),
    );
  }

  /** `make` fills an empty folder. The record is written last, so work that was cut short is done again. */
  async ensure(
    identity: string,
    signal: AbortSignal,
    make: (entry: string, signal: AbortSignal) => Promise<Image>,
  ): Promise<Image> {
    const key = sha256(identity).slice(0, 32);
    const entry = join(this.dir, key);
    const makeOnce = async (shared: AbortSignal): Promise<Image> => {
      const made = this.use(entry);
      if (made) return made;
      await removeFolder(entry);
      await mkdir(entry);
      try {
        const image = await make(entry, shared);
        await writeAtomic(join(entry, RECORD), JSON.stringify(image));
        return image;
      } catch (error) {
        await removeFolder(entry);
        throw error;
      }
    };
    return (
      this.use(entry) ??
      this.work.join(key, signal, async (shared) => {
        await mkdir(this.dir, { recursive: true });
        return withLock(join(this.dir, `.${key}`), () => makeOnce(shared), shared);
      })
    );
  }

  /** `mounted` are the folders that sandboxes are using. */
  async prune(unusedSince: number, mounted: string[]): Promise<number> {
    let removed = 0;
    for (const key of listDir(this.dir)) {
      const entry = join(this.dir, key);
      const isStale = (): boolean => existsSync(entry) && statSync(entry).mtimeMs < unusedSince;
      if (!isStale() || mounted.some((folder) => dirname(folder) === entry)) continue;
      await withLock(join(this.dir, `.${key}`), async () => {
        if (!isStale()) return;
        await removeFolder(join(entry, RECORD));
        await removeFolder(entry);
        removed++;
      });
    }
    return removed;
  }

  private use(entry: string): Image | null {
    const image = readIntact(join(entry, RECORD), imageSchema);
    if (image) utimesSync(entry, new Date(), new Date());
    return image;
  }
}
