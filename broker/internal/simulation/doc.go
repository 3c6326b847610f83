// Package simulation tests whole topics in the simulated cluster of package world. It has only tests.
//
// The registry, the topics with their extensions, the state logs, cursors and dispatchers are the real ones. Seeded
// clients take the place of the protocol servers, and a model of what they were promised checks all that they get.
//
// Invariants:
//   - The model shares no logic with the product.
//   - A request whose outcome is unknown excuses all that it may have done, and promises nothing. Only an answer from
//     a topic's newest load is a promise, since a deposed owner may answer late.
package simulation
