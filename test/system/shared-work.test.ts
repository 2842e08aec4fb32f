import { expect, jest, test } from '@jest/globals';
import pLimit from 'p-limit';
import { inTurn } from '../../system/shared-work';

test('an abort takes work out of the line, and waits for work that has begun', async () => {
  const limit = pLimit(1);
  const [begun, waiting] = [new AbortController(), new AbortController()];
  const ran: string[] = [];
  let finish: (value: string) => void;
  await new Promise<void>((resolve) => {
    void inTurn(limit, begun.signal, () => {
      resolve();
      return new Promise<string>((done) => (finish = done));
    }).then((value) => ran.push(value));
  });
  const second = inTurn(limit, waiting.signal, async () => ran.push('second'));
  const third = inTurn(limit, new AbortController().signal, async () => ran.push('third'));

  begun.abort();
  waiting.abort();
  await expect(second).rejects.toMatchObject({ name: 'AbortError' });
  expect(ran).toEqual([]);
  finish('first');
  await third;
  expect(ran).toEqual(['first', 'third']);
});

test('work that hangs gives up its turn after 30 s', async () => {
  jest.useFakeTimers();
  try {
    const limit = pLimit(1);
    const { signal } = new AbortController();
    const next = jest.fn(async () => undefined);
    void inTurn(limit, signal, () => new Promise(() => undefined));
    void inTurn(limit, signal, next);

    await jest.advanceTimersByTimeAsync(29_999);
    expect(next).not.toHaveBeenCalled();
    await jest.advanceTimersByTimeAsync(1);
    expect(next).toHaveBeenCalledTimes(1);
  } finally {
    jest.useRealTimers();
  }
});
