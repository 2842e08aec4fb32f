/** What every kind of store must do. */
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { randomBytes } from 'node:crypto';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { resultOf } from '../../core/outcome';
import { DirectoryStore } from '../../store/directory';
import { Pauses } from '../../store/pauses';
import { S3Store } from '../../store/s3';
import { cancelEarly, wasCancelledEarly, writeResult, type Store } from '../../store/store';
import { TrialIndex } from '../../store/trial-index';
import { describeS3, startS3 } from '../support/s3';
import { tempDir, writeFiles } from '../support/tasks';

function contract(open: () => Store) {
  test('pauses and resumes that are sent at once, through several gateways, all count', async () => {
    const gateways = [1, 2, 3, 4].map(() => new Pauses(open(), 'q'));
    const runs = Array.from({ length: 24 }, (_, index) => ({ run: `r${index}` }));
    await Promise.all(runs.map((labels, index) => gateways[index % 4].pause(labels)));
    expect(new Set(await gateways[0].list())).toEqual(new Set(runs));
    await Promise.all(runs.slice(1).map((labels, index) => gateways[index % 4].resume(labels)));
    expect(await gateways[1].list()).toEqual([runs[0]]);
  });

  test('a damaged file of pauses holds nobody, and the next pause replaces it', async () => {
    const store = open();
    await store.put('_torn', 'pauses.json', '{"version": 1, "pau');
    const pauses = new Pauses(store, 'torn');
    expect(await pauses.list()).toEqual([]);
    expect(await pauses.pause({ run: 'a' })).toEqual([{ run: 'a' }]);
  });

  test('an index finds what was stored before it, and follows additions and removals', async () => {
    const store = open();
    const put = (id, step) => {
      const identity = {
        id,
        task: 't',
        group: null,
        labels: { step },
        submitted_at: new Date().toISOString(),
        request_sha256: null,
      };
      return writeResult(store, resultOf(identity, { timings: {}, retries: [] }, Date.now()));
    };
    await Promise.all([put('early', '1'), store.put('early', 'a/b/c', 'xyz')]);
    const indexes = [1, 2].map(() => new TrialIndex(store, tempDir(), () => undefined));
    const found = async (index) => (
      await index.reconcile(),
      index.rows({ labels: { step: '1' } }, 9).map(({ id }) => id)
    );
    expect(await found(indexes[0])).toEqual(['early']);
    await Promise.all([put('late', '1'), put('other', '2'), store.put('late', 'a/b', 'xyz')]);
    expect(await store.files('late')).toContainEqual({
      file: 'a/b',
      bytes: 3,
      writtenAt: expect.any(Number),
    });
    await Promise.all([store.remove('early'), store.remove('late', 'a/b')]);
    expect(await store.files('late')).toHaveLength(1);
    for (const index of indexes) expect(await found(index)).toEqual(['late']);
  });

  test('of many who would create a file, one does', async () => {
    const store = open();
    const wrote = await Promise.all(
      ['a', 'b', 'c', 'd', 'e'].map(
        async (text) => (await store.update('first', 'f', (old) => (old ? null : text))) && text,
      ),
    );
    expect(wrote.filter(Boolean)).toEqual([String(await store.get('first', 'f'))]);
  });

  test('a large file goes up and comes down whole', async () => {
    const [store, bytes] = [open(), randomBytes(20 * 2 ** 20)];
    expect([await store.has('large', 'f'), await store.download('large', 'f')]).toEqual([false, null]);
    await store.upload('large', 'f', join(writeFiles(tempDir(), { f: bytes }), 'f'));
    expect(await store.has('large', 'f')).toBe(true);
    expect((await buffer(await store.download('large', 'f'))).equals(bytes)).toBe(true);
  });

  test('downloads that nobody reads hold nothing else up', async () => {
    const store = open();
    await store.put('unread', 'f', randomBytes(2 ** 18));
    const unread = await Promise.all(Array.from({ length: 60 }, () => store.download('unread', 'f')));
    expect(await store.has('unread', 'f')).toBe(true);
    for (const download of unread) download.destroy();
  });

  test('the cancel marker has a version, and one without is version 1', async () => {
    const store = open();
    await cancelEarly(store, 'new');
    await store.put('old', 'cancelled', new Date().toISOString());
    await store.put('later', 'cancelled', `${new Date().toUTCString()} (version 2)`);
    expect(await Promise.all(['new', 'old', 'none'].map((id) => wasCancelledEarly(store, id)))).toEqual([
      true,
      true,
      false,
    ]);
    await expect(wasCancelledEarly(store, 'later')).rejects.toThrow('format version 2');
  });
}

describe('a folder', () => {
  const dir = tempDir();
  contract(() => new DirectoryStore(dir));
});

describeS3('S3', () => {
  let s3: Awaited<ReturnType<typeof startS3>>;
  beforeAll(async () => {
    s3 = await startS3('contract');
    Object.assign(process.env, s3.env);
  });
  afterAll(() => void s3.close());
  contract(() => new S3Store('s3://contract/trials'));
});
