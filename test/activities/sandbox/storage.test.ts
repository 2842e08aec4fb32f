import { expect, jest, test } from '@jest/globals';
import { StorageGauge } from '../../../activities/sandbox/storage';

test('a flood is stopped while our own files are still being removed', async () => {
  let mb = 0;
  const flooded = { hostFreeBytes: () => Infinity, diskUsage: async () => (mb += 600) * 2 ** 20 };
  const gauge = new StorageGauge(flooded, {
    bytes: 0,
    mb: 8,
    name: '8 MB',
    shed: () => new Promise(() => {}),
  });
  jest.spyOn(Date, 'now').mockReturnValue(Date.now() + 60_000);
  await expect(gauge.check()).rejects.toThrow('it wrote 1800 MB, past 8 MB');
});
