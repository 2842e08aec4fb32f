import { expect, test } from '@jest/globals';
import { z } from 'zod';
import { digestOf } from '../../core/digest';
import { groupRequestSchema, parseGroupRequest } from '../../core/group';
import { requestDigest, withoutLaterDefaults } from '../../core/identity';
import { parseTrialRequest } from '../../core/request-checks';

const policy = { base_url: 'http://127.0.0.1:8000/v1', model: 'm' };

test('requests have the digests that the first release stored', () => {
  expect([
    requestDigest(parseTrialRequest({ task: 't', agent: { name: 'oracle' } }, {})),
    requestDigest(
      parseTrialRequest({ task: 't', policy, credit: {}, extra_info: {}, tool_selection: [] }, {}),
    ),
    requestDigest(parseGroupRequest({ task: 't', policy, n: 4 }, {})),
  ]).toEqual([
    '42e80bec35286e161972f7ce7cea55d4e54bc5df3018d826b64012a2987dd35c',
    'f65a757255ab684ba98213232c68b91218ed0d0e5932b4016e1e964e8adb7bd6',
    '736a68980bbedbacc629cccd74d914b96298f9df4ba905004f0e127aab6c4b76',
  ]);
});

test('a later field changes the identity only of a request that sets it to something else than its default', () => {
  const later = groupRequestSchema.extend({
    mode: z.string().default('usual'),
    table: z.strictObject({ size: z.int().default(1), list: z.array(z.string()).default([]) }).prefault({}),
    agent: groupRequestSchema.shape.agent
      .unwrap()
      .extend({ quick: z.boolean().default(false) })
      .prefault({}),
  });
  const request = { task: 't', policy, n: 4 };
  const digest = (more) => digestOf(withoutLaterDefaults(later.parse({ ...request, ...more }), later));
  const released = requestDigest(parseGroupRequest(request, {}));
  expect([{}, { mode: 'usual', table: { list: [] }, agent: { quick: false } }].map(digest)).toEqual([
    released,
    released,
  ]);
  const others = [{ mode: 'other' }, { table: { size: 2 } }, { agent: { quick: true } }].map(digest);
  expect(new Set([released, ...others]).size).toBe(4);
});

test('parsing fills in no field that a worker of the first release would refuse', () => {
  const spec = parseGroupRequest({ task: 't', policy, credit: {}, n: 4 }, {});
  expect(withoutLaterDefaults(spec)).toEqual(spec);
});
