import { existsSync, statSync, utimesSync } from 'node:fs';
import { mkdir } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { sha256 } from '../../../core/digest';
import { listDir, readJson, writeAtomic } from '../../files';
import { withLock } from '../../lock';
import { SharedWork } from '../../shared-work';
import { removeFolder } from '../folders';
import { imageAt, imageSchema, type Image } from './image';
import { unpack, type Source } from './sources';

const RECORD = 'image.json';

/** The images that this host has unpacked or built, each made once however many trials and processes want it. */
export class ImageStore {
  private readonly work = new SharedWork<Image>();

  constructor(private readonly dir: string) {}

  unpacked(source: Source, signal: AbortSignal): Promise<Image> {
    const { path, identity } = source;
    if (path !== undefined && statSync(path).isDirectory()) return Promise.resolve(imageAt(path));
    return this.ensure(identity, signal, async (entry, shared) => {
      const scratch = join(entry, 'scratch');
      await mkdir(scratch);
      const image = await unpack(source, join(entry, 'root'), scratch, shared);
      await removeFolder(scratch);
      return image;
    });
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
  async prune(unusedSince: number, mounted: string[]): Promise<void> {
    for (const key of listDir(this.dir)) {
      const entry = join(this.dir, key);
      const isStale = (): boolean => existsSync(entry) && statSync(entry).mtimeMs < unusedSince;
      if (!isStale() || mounted.some((folder) => dirname(folder) === entry)) continue;
      await withLock(join(this.dir, `.${key}`), async () => {
        if (!isStale()) return;
        await removeFolder(join(entry, RECORD));
        await removeFolder(entry);
      });
    }
  }

  private use(entry: string): Image | null {
    const image = readJson(join(entry, RECORD), imageSchema);
    if (image) utimesSync(entry, new Date(), new Date());
    return image;
  }
}
