import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { randomUUID } from 'node:crypto';
import { frameReader } from '../../../activities/relay/protocol';

test("the relay's frames arrive whole, however its bytes are split", () => {
  fc.assert(
    fc.property(fc.array(fc.uint8Array()), fc.integer({ min: 1, max: 400 }), (bodies, size) => {
      const call = { type: 'call', id: randomUUID(), path: '/é', headers: {}, waited_ms: 0 };
      const frames = bodies.flatMap((body) => [
        Buffer.from(`${JSON.stringify({ ...call, bytes: body.length })}\n`),
        body,
      ]);
      const [stream, got] = [Buffer.concat(frames), []];
      const read = frameReader((_frame, body) => got.push(Uint8Array.from(body)));
      for (let at = 0; at < stream.length; at += size)
        expect(read(stream.subarray(at, at + size))).toBe(true);
      expect(got).toEqual(bodies);
    }),
  );
});

test('a line without end is refused', () => {
  expect(frameReader(() => undefined)(Buffer.alloc(2 ** 20, 'x'))).toBe(false);
});
