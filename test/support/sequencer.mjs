import Sequencer from '@jest/test-sequencer';

// Jest takes a short file for a quick one. Begun last, these would run on alone while a core stands idle.
const isLong = ({ path }) =>
  Number(/bench\/|chart|named|faults|cli\/|upgrade\/|phases\/|workers\/host\//.test(path));

export default class extends Sequencer {
  sort(tests) {
    return super.sort(tests).toSorted((a, b) => isLong(b) - isLong(a));
  }
}
